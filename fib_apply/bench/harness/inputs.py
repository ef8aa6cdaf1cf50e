"""Values for the inputs of any definition: what a workload stores, and fresh ones for the rest."""

import functools
import random
from collections.abc import Callable, Mapping
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from fib_apply.data import Definition, SafetensorsInput, ScalarInput, Workload
from fib_apply.data.definition import torch_dtype

Fetch = Callable[[str], bytes]
# A large tensor repeats a block of this many values. It is prime, so that rows still differ.
BLOCK = 1_000_003
# A definition sizes it one too long, while real calls pass an entry for each request.
_LOOSELY_SIZED = "kv_last_page_len"
_seeds = random.Random()


def start_from(seed: int) -> None:
    """All inputs from here on follow from `seed`, so that a failure can be replayed."""
    _seeds.seed(seed)


def new_seed() -> int:
    """Not from torch's generator, which a solution can seed."""
    return _seeds.getrandbits(62)


def stored_inputs(workload: Workload, fetch: Fetch) -> dict[str, Any]:
    """The scalars and tensors that a workload gives, on the CPU."""
    blob = functools.cache(lambda path: safetensors.torch.load(fetch(path)))
    stored: dict[str, Any] = {}
    for name, spec in workload.inputs.items():
        if isinstance(spec, ScalarInput):
            stored[name] = spec.value
        elif isinstance(spec, SafetensorsInput):
            stored[name] = blob(spec.path)[spec.tensor_key]
    return stored


def randomise(tensor: Tensor, generator: torch.Generator, scale: float = 1.0) -> None:
    """In place, and unseen by the tensor's version counter."""
    target, count = tensor.data, tensor.numel()
    if count <= BLOCK or not target.is_contiguous():
        target.copy_(_draw(count, target, generator, scale).view(target.shape))
        return
    block, whole = _draw(BLOCK, target, generator, scale), count - count % BLOCK
    target.view(-1)[:whole].view(-1, BLOCK).copy_(block)
    target.view(-1)[whole:].copy_(block[: count - whole])


def _draw(count: int, like: Tensor, generator: torch.Generator, scale: float) -> Tensor:
    where: dict[str, Any] = {"device": like.device, "generator": generator}
    if like.dtype == torch_dtype("float4_e2m1"):  # two values to a byte, and none is a NaN
        return torch.randint(256, (count,), dtype=torch.uint8, **where).view(like.dtype)
    if like.is_floating_point():
        return torch.randn(count, **where).mul_(scale).to(like.dtype)
    low, high = (-128, 128) if like.dtype.is_signed else (0, 2 if like.dtype == torch.bool else 256)
    return torch.randint(low, high, (count,), **where).to(like.dtype)


class Inputs:
    """One call's arguments, by name. They keep their addresses through every `refill`."""

    def __init__(
        self,
        definition: Definition,
        axes: Mapping[str, int],
        stored: Mapping[str, Any],
        device: torch.device,
    ) -> None:
        self.device = device
        self.values: dict[str, Any] = {}
        self.random: dict[str, Tensor] = {}
        shapes = definition.get_input_shapes(axes)
        for (name, spec), shape in zip(definition.inputs.items(), shapes, strict=True):
            given = stored.get(name)
            optional = (spec.model_extra or {}).get("optional")
            if isinstance(given, Tensor) and shape is not None:
                self.values[name] = self._placed(name, given, shape, torch_dtype(spec.dtype))
            elif given is not None:
                self.values[name] = given.item() if isinstance(given, Tensor) else given
            elif optional and "float" not in spec.dtype:
                self.values[name] = None
            elif shape is None:
                self.values[name] = _scalar(torch_dtype(spec.dtype))
            else:
                tensor = torch.empty(shape, dtype=torch_dtype(spec.dtype), device=device)
                self.values[name] = self.random[name] = tensor
        wide = [n for n, t in self.random.items() if t.is_floating_point() and t.itemsize > 1]
        self.scaled = wide[0] if wide else None  # the input whose magnitude is varied
        # With every value stored, a solution could pass by remembering one result.
        fresh = any(tensor.is_floating_point() for tensor in self.random.values())
        tensors = {n: value for n, value in self.values.items() if isinstance(value, Tensor)}
        floats = {n: t for n, t in tensors.items() if t.is_floating_point() and t.ndim}
        self._rotated = {} if fresh else {name: tensor.clone() for name, tensor in floats.items()}

    def refill(self, seed: int | None, magnitude: float = 1.0) -> None:
        """Without a seed, stored values are exactly as stored."""
        generator = torch.Generator(self.device).manual_seed(new_seed() if seed is None else seed)
        for name, tensor in self.random.items():
            randomise(tensor, generator, magnitude if self._scales(name, magnitude) else 1.0)
        for number, (name, original) in enumerate(self._rotated.items()):
            # Never a whole turn, nor its neighbour's shift, which would keep their product.
            shift = 0 if seed is None else 1 + (seed + number) % max(original.shape[-1] - 1, 1)
            self.values[name].data.copy_(original.roll(shift, -1))

    def _scales(self, name: str, magnitude: float) -> bool:
        """Alike inputs shrink together, as a residual must for an epsilon to show."""
        if self.scaled is None or name == self.scaled:
            return name == self.scaled
        tensor, first = self.random[name], self.random[self.scaled]
        return magnitude < 1 and (tensor.shape, tensor.dtype) == (first.shape, first.dtype)

    def _placed(self, name: str, given: Tensor, shape: list[int], dtype: torch.dtype) -> Tensor:
        if given.dtype != dtype or (list(given.shape) != shape and name != _LOOSELY_SIZED):
            raise ValueError(
                f"its blob holds {name} as {given.dtype} {list(given.shape)}, not {dtype} {shape}"
            )
        return torch.empty(given.shape, dtype=dtype, device=self.device).copy_(given)


def _scalar(dtype: torch.dtype) -> float | bool:
    """Small and positive, as scales and counts are."""
    if dtype.is_floating_point:
        return (2 + new_seed() % 7) / 32
    return bool(new_seed() % 2) if dtype == torch.bool else 1 + new_seed() % 4
