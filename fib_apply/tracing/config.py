"""Which policies trace which definition."""

from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, model_validator

from fib_apply.configs import Registry
from fib_apply.tracing.policy import FilterPolicy, InputDumpPolicy, PolicyRegistry


class TracingConfig(BaseModel):
    """Policies by name, with their arguments. `input_dump_policy` may be a list of inputs instead.

    Scalars and index tensors are saved whatever it says, since a workload cannot run without them.
    """

    model_config = ConfigDict(extra="forbid")

    input_dump_policy: str | list[str] = "dump_none"
    input_dump_policy_kwargs: dict[str, Any] = Field(default_factory=dict)
    filter_policy: str = "keep_all"
    filter_policy_kwargs: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _know_policies(self) -> "TracingConfig":
        for field, known in (
            ("input_dump_policy", PolicyRegistry.list_input_dump_policies()),
            ("filter_policy", PolicyRegistry.list_filter_policies()),
        ):
            name = getattr(self, field)
            if isinstance(name, str) and name not in known:
                raise ValueError(f"Unknown {field} {name!r}: choose from {', '.join(known)}")
        return self

    def create_input_dump_policy(self) -> InputDumpPolicy:
        if not isinstance(self.input_dump_policy, str):
            raise ValueError("input_dump_policy is a static list of inputs, not a policy")
        policy = PolicyRegistry.get_input_dump_policy(self.input_dump_policy)
        assert policy is not None
        return policy(**self.input_dump_policy_kwargs)

    def create_filter_policy(self) -> FilterPolicy:
        policy = PolicyRegistry.get_filter_policy(self.filter_policy)
        assert policy is not None
        return policy(**self.filter_policy_kwargs)

    def get_inputs_to_dump(self, names: Sequence[str], values: Sequence[Any]) -> dict[str, Any]:
        inputs = dict(zip(names, values, strict=False))
        chosen = self.input_dump_policy
        if isinstance(chosen, str):
            chosen = self.create_input_dump_policy().dump(inputs)
        if not isinstance(chosen, list):
            raise ValueError(f"the dump policy must return a list of names, not {chosen!r}")
        if unknown := [name for name in chosen if name not in inputs]:
            raise ValueError(f"invalid input name {unknown[0]!r}: choose from {', '.join(inputs)}")
        return {name: inputs[name] for name in chosen}


class TracingConfigRegistry(Registry[TracingConfig]):
    """A `TracingConfig` for each definition."""
