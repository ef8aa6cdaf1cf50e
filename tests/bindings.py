"""Small compiled solutions of `SCALE`. They include as little as will do, to build quickly."""

from fib_apply.agents import FFI_PROMPT
from tests.records import solution

_FFI_HOST = """
    #include <tvm/ffi/container/tensor.h>
    #include <tvm/ffi/function.h>
    #include "math/times.h"

    void scale(tvm::ffi::TensorView x, double factor, tvm::ffi::TensorView y) {
      for (int64_t i = 0; i < x.numel(); ++i)
        ((float*)y.data_ptr())[i] = times(((float*)x.data_ptr())[i], factor);
    }
    TVM_FFI_DLL_EXPORT_TYPED_FUNC(run, scale);
"""
FFI_CPP = solution(
    "ffi_cpp",
    {
        "main.cpp": _FFI_HOST,
        "math/times.h": "float times(float a, float b);",
        "math/times.cpp": "float times(float a, float b) { return a * b; }",
    },
    language="cpp",
)

# The example in the prompt, so that it is known to work.
_FFI_DEVICE = FFI_PROMPT.split("```")[1].removeprefix("cpp")
FFI_CUDA = solution("ffi_cuda", {"kernel.cu": _FFI_DEVICE}, language="cuda", binding="tvm-ffi")
FFI_HIP = solution(
    "ffi_hip",
    {"kernel.hip": "#include <hip/hip_runtime.h>" + _FFI_DEVICE.replace("cudaS", "hipS")},
    language="hip",
)

# It returns its output, and states neither that nor its binding. Converting the tensors by hand
# spares the compiler most of torch's headers.
_TORCH_HOST = """
    #include <c10/macros/Macros.h>
    #include <pybind11/pybind11.h>
    namespace py = pybind11;

    void launch(const float* x, float factor, float* y, int64_t count, void* stream);

    py::object scale(py::object x, double factor) {
      py::object torch = py::module_::import("torch"), y = torch.attr("empty_like")(x);
      auto address = [](py::object t) { return (float*)t.attr("data_ptr")().cast<intptr_t>(); };
      intptr_t stream = 0;
      if (x.attr("is_cuda").cast<bool>())
        stream = torch.attr("cuda").attr("current_stream")().attr("cuda_stream").cast<intptr_t>();
      launch(address(x), factor, address(y), x.attr("numel")().cast<int64_t>(), (void*)stream);
      return y;
    }
    PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("run", &scale); }
"""
_LAUNCH = "void launch(const float* x, float factor, float* y, long count, void* stream)"
TORCH_CPP = solution(
    "torch_cpp",
    {
        "main.cpp": _TORCH_HOST,
        "loop/main.cpp": _LAUNCH + "{ while (count--) y[count] = x[count] * factor; }",
    },
    language="cpp",
)
_KERNEL = f"""
    #include <cuda_runtime.h>

    __global__ void scale(const float* x, float factor, float* y, long count) {{
      long i = blockIdx.x * 256L + threadIdx.x;
      if (i < count) y[i] = x[i] * factor;
    }}
    {_LAUNCH} {{
      scale<<<(count + 255) / 256, 256, 0, (cudaStream_t)stream>>>(x, factor, y, count);
    }}
"""
TORCH_CUDA = solution(
    "torch_cuda", {"main.cpp": _TORCH_HOST, "kernel.cu": _KERNEL}, language="cuda", binding="torch"
)

# As solutions are usually written.
_USUAL = """
    #include <torch/extension.h>

    void scale(torch::Tensor x, double factor, torch::Tensor y) { y.copy_(x * factor); }
    PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("run", &scale); }
"""
TORCH_USUAL = solution("torch_usual", {"main.cpp": _USUAL}, language="cpp", binding="torch")
