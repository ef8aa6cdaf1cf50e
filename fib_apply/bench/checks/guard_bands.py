"""Poisons new tensors and puts guard bands around them, whoever allocates them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fib_apply.adapters import layouts
from fib_apply.builders.calling import CheckingMode

BAND_BYTES = 4096
POISON = 0xFF  # a NaN in every floating-point dtype, and -1 in the integers
# Each is kept until it is inspected, and some solutions allocate in a loop.
MOST_GUARDED, MOST_BYTES = 64, 2 << 30
_EMPTY = {torch.empty, torch.empty_like, torch.empty_strided, Tensor.new_empty}
_FILLED = {torch.zeros, torch.zeros_like, torch.full, torch.full_like, Tensor.new_zeros}


class GuardBands(CheckingMode):
    """While it is entered, it guards what Python code allocates on `device`."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self._buffers: list[Tensor] = []

    def __enter__(self) -> "GuardBands":
        self._token = layouts.use_dispatcher.set(True)
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)  # type: ignore[no-untyped-call]
        layouts.use_dispatcher.reset(self._token)

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if torch.compiler.is_compiling() or (func not in _EMPTY and func not in _FILLED):
            return result
        plain = type(result) is Tensor and result.layout == torch.strided and result.numel()
        full = len(self._buffers) >= MOST_GUARDED or sum(map(len, self._buffers)) > MOST_BYTES
        if not plain or full or result.device != self._device:
            return result
        if kwargs and (kwargs.get("out") is not None or kwargs.get("requires_grad")):
            return result
        nbytes = result.untyped_storage().nbytes() + 2 * BAND_BYTES
        new, layout = result.new_empty(0), (result.shape, result.stride())
        result = None if func in _EMPTY else result  # a cache's memory is needed only once
        buffer = torch.full((nbytes,), POISON, dtype=torch.uint8, device=self._device)
        self._buffers.append(buffer)
        # A storage of its own, since `as_strided` counts its offset from the storage's start.
        inner = buffer.untyped_storage()[BAND_BYTES : nbytes - BAND_BYTES]
        guarded = new.set_(inner, 0, *layout)
        return guarded if result is None else guarded.copy_(result)

    def breached(self) -> bool:
        """Whether a band has been written to since this was last asked."""
        bands = [band for b in self._buffers for band in (b[:BAND_BYTES], b[-BAND_BYTES:])]
        written = bool(bands) and bool((torch.cat(bands) != POISON).any())
        for band in bands * written:  # or the next candidate would get the blame
            band.fill_(POISON)
        return written


def poison(tensor: Tensor) -> None:
    bits(tensor).fill_(-1)


def bits(tensor: Tensor) -> Tensor:
    """A view as integers, in which a NaN equals itself. Writes skip the version counter."""
    return tensor.data.view(getattr(torch, f"int{8 * tensor.itemsize}"))
