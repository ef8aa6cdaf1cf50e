"""What the adapters of a model's small layers share: norms, activations and merges of states."""

from typing import Any, ClassVar

from torch import Tensor

from fib_apply.adapters.base import (
    Adapter,
    Call,
    CallSetup,
    Copies,
    Form,
    Inputs,
    Snapshot,
    Tensors,
)
from fib_apply.adapters.layouts import laid_out, lay_out, layout_of
from fib_apply.ops.sizes import Case

NEW, OUT, IN_PLACE = (), ("out",), ("in_place",)  # a form's flags: where the result goes


class Layer(Adapter):
    """The host takes the definition's inputs in their order, then any `constants`, then `out`.

    It returns its results, or None if it has written them over its first inputs.
    """

    # The tensors that `read` returns. Those that the definition has bear its names.
    tensor_names: ClassVar[tuple[str, ...]]
    result_names: ClassVar[tuple[str, ...]] = ("output",)

    def constants(self, op: Any) -> tuple[Any, ...]:
        return ()

    def like_result(self, x: Tensor) -> Tensor:
        """A view of the first input that has the result's shape."""
        return x

    def named(self, tensors: Tensors) -> dict[str, Tensor]:
        return dict(zip(self.tensor_names, tensors, strict=False))

    def snapshot(self, call: Call, context: None, tensors: Tensors) -> Snapshot:
        return Snapshot(layout_of(**self.named(tensors)), call.op.axes(Case(call.size.rows)))

    def setup(self, op: Any, form: Form, case: Case, inputs: Inputs, copies: Copies) -> CallSetup:
        laid = laid_out(inputs, case.layout)
        x, *_ = tensors = tuple(laid.values())
        keywords, destinations = {}, []
        if "out" in form.flags:
            destinations = lay_out(self.like_result(x), case.layout.get("out", {}))
            keywords["out"] = destinations[0]
        elif "in_place" in form.flags:
            keywords["out"] = x

        def results(returned: Tensor | Tensors | None) -> dict[str, Tensor]:
            written = (returned,) if isinstance(returned, Tensor) else returned or tensors
            return dict(zip(self.result_names, written, strict=False))

        return CallSetup([((*tensors, *self.constants(op)), keywords)], laid, destinations, results)
