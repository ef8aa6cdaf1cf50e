"""Which config holds for which definition, for apply and tracing alike."""

from collections.abc import Mapping
from typing import Any, Generic, TypeVar

from pydantic import BaseModel, ConfigDict, Field

ConfigT = TypeVar("ConfigT", bound=BaseModel)
RegistryT = TypeVar("RegistryT", bound="Registry[Any]")


class Registry(BaseModel, Generic[ConfigT]):
    """A definition that has no config of its own, where there is no `default`, is left alone."""

    model_config = ConfigDict(extra="forbid")

    default: ConfigT | None = None
    per_definition: dict[str, ConfigT] = Field(default_factory=dict)

    @classmethod
    def of(cls: type[RegistryT], config: Any) -> RegistryT:
        """From a registry, a config for all definitions, or a mapping from names to configs."""
        if isinstance(config, cls):
            return config
        if isinstance(config, Mapping):
            return cls(per_definition=dict(config))
        return cls(default=config)

    def get(self, def_name: str) -> ConfigT | None:
        return self.per_definition.get(def_name, self.default)

    def register(
        self: RegistryT, def_name: str, config: Any, *, override: bool = False
    ) -> RegistryT:
        if def_name in self.per_definition and not override:
            raise ValueError(f"A config for {def_name!r} already exists: pass override=True")
        return self.register_many({def_name: config}, override=True)

    def register_many(
        self: RegistryT, configs: Mapping[str, Any], *, override: bool = False
    ) -> RegistryT:
        """Registers all of them, or none."""
        if (taken := sorted(self.per_definition.keys() & configs.keys())) and not override:
            raise ValueError(f"Configs for {', '.join(taken)} already exist: pass override=True")
        self.per_definition.update(self.of(configs).per_definition)
        return self
