from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, ValidationError

from decision.errors import explain
from decision.limits import MAX_TIMEOUT_MS, Limits


class ConfigError(ValueError):
    pass


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)


class TargetConfig(_Section):
    model: str = Field(min_length=1)
    """A Hugging Face name, or a folder."""
    name: str | None = None
    """What responses call the model. `model`, if left out."""
    scorer: Literal["auto", "tree", "branch"] = "auto"
    num_gpus: NonNegativeFloat | None = None
    """For each replica. If left out: one where the cluster has any."""
    num_cpus: NonNegativeFloat | None = None
    """For each replica. If left out: one beside a GPU, and otherwise a whole node's."""
    engine_args: dict[str, Any] = {}
    """Passed to vLLM's `AsyncEngineArgs`."""

    @property
    def served_name(self) -> str:
        return self.name or self.model


class AppConfig(_Section):
    """The `args` of the application in a Serve config."""

    target: TargetConfig
    limits: Limits = Limits()
    timeout_ms: int = Field(600_000, gt=0, le=MAX_TIMEOUT_MS)

    @classmethod
    def from_args(cls, args: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(dict(args))
        except ValidationError as error:
            raise ConfigError(f"in the application's args, {explain(error)}") from None
