import torch

e4m3_dtype = torch.float8_e4m3fn
