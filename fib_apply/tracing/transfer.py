"""Copies index tensors to the host without making anybody wait."""

from collections.abc import Mapping

import torch


class Transfer:
    """Start it and release it in the serving thread; read it in any.

    The reader polls a flag in host memory, not an event, and frees no pinned memory: a CUDA call
    from another thread would spoil a graph that the serving thread is capturing.
    """

    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self._shapes = {name: tensor.shape for name, tensor in tensors.items()}
        self._host: torch.Tensor | None = None
        self.finished = False
        if not tensors:
            return
        packed = torch.cat([each.flatten() for each in tensors.values()])
        # Not an inference tensor, whatever mode the application is in.
        with torch.inference_mode(False):
            host = torch.empty(
                len(packed) + 1, dtype=packed.dtype, device="cpu", pin_memory=packed.is_cuda
            )
        host[-1] = 0
        host[:-1].copy_(packed, non_blocking=True)
        host[-1:].copy_(packed.new_ones(1), non_blocking=True)  # the stream keeps the order
        self._host = host

    @property
    def arrived(self) -> bool:
        return self._host is None or bool(self._host[-1])

    def read(self) -> dict[str, torch.Tensor]:
        if self._host is None:
            return {}
        sizes = [shape.numel() for shape in self._shapes.values()]
        parts = torch.split(torch.from_numpy(self._host.numpy()[:-1].copy()), sizes)
        return {n: x.view(shape) for (n, shape), x in zip(self._shapes.items(), parts, strict=True)}

    def release(self) -> bool:
        """Free the host memory if the reader has finished."""
        if self.finished:
            self._host = None
        return self.finished
