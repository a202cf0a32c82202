"""The `args` of the application in a Serve config. Sizes in tokens are for one replica."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

from speculative.options import SpeculationOptions
from treeserve_client.wire.errors import explain
from treeserve_client.wire.input_model import ClosedModel
from treeserve_client.wire.limits import MAX_TIMEOUT_MS, Limits

_Name: TypeAlias = Annotated[str, Field(min_length=1)]


class ConfigError(ValueError):
    pass


class Autoscaling(ClosedModel):
    """Keys named `target_x` are a replica's wanted load. The others are Serve's own."""

    min_replicas: NonNegativeInt = 1
    max_replicas: PositiveInt
    upscale_delay_s: NonNegativeFloat = 10
    downscale_delay_s: NonNegativeFloat = 300
    downscale_to_zero_delay_s: NonNegativeFloat | None = None
    look_back_period_s: PositiveFloat = 30

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.min_replicas > self.max_replicas:
            raise ValueError("min_replicas is above max_replicas")
        return self


class TargetAutoscaling(Autoscaling):
    target_queued_tokens: PositiveInt = 100_000
    target_running_sequences: PositiveInt = 128
    target_cache_use: float = Field(0.8, gt=0, le=1)


class DraftAutoscaling(Autoscaling):
    target_queued_tokens: PositiveInt = 400_000
    target_running_sequences: PositiveInt = 32


class EmbedderAutoscaling(Autoscaling):
    target_queued_tokens: PositiveInt = 100_000


class RouterAutoscaling(Autoscaling):
    min_replicas: PositiveInt = 1
    target_cpu_use: PositiveFloat = 0.6


class Replicated(ClosedModel):
    num_replicas: PositiveInt = 1
    autoscaling: Autoscaling | None = None

    @model_validator(mode="after")
    def _check_one_count(self) -> Self:
        if self.autoscaling and "num_replicas" in self.model_fields_set:
            raise ValueError("give num_replicas or autoscaling, not both")
        return self

    @property
    def min_replicas(self) -> int:
        return self.autoscaling.min_replicas if self.autoscaling else self.num_replicas

    @property
    def max_replicas(self) -> int:
        return self.autoscaling.max_replicas if self.autoscaling else self.num_replicas


class ModelConfig(Replicated):
    model: str = Field(min_length=1)
    """A Hugging Face name, or a folder."""
    num_gpus: NonNegativeFloat | None = None
    """For each rank. If left out: one where the cluster has any."""
    num_cpus: NonNegativeFloat | None = None
    """For each replica. If left out: one beside a GPU, and otherwise its share of the cluster's."""
    engine_args: dict[str, Any] = Field({})
    """Passed to vLLM's `AsyncEngineArgs`."""

    @field_validator("num_gpus")
    @classmethod
    def _check_share(cls, num_gpus: float | None) -> float | None:
        if num_gpus and num_gpus > 1:
            raise ValueError("num_gpus is for each rank; set engine_args.tensor_parallel_size")
        return num_gpus

    @field_validator("engine_args")
    @classmethod
    def _check_sizes(cls, engine_args: dict[str, Any]) -> dict[str, Any]:
        for key in ("tensor_parallel_size", "pipeline_parallel_size"):
            if type(size := engine_args.get(key, 1)) is not int or size < 1:
                raise ValueError(f"{key} must be a whole number above zero")
        if engine_args.get("data_parallel_size", 1) != 1:
            raise ValueError("use num_replicas in place of data_parallel_size")
        return engine_args

    @property
    def num_stages(self) -> int:
        return int(self.engine_args.get("pipeline_parallel_size", 1))

    @property
    def num_ranks(self) -> int:
        return int(self.engine_args.get("tensor_parallel_size", 1)) * self.num_stages


class TargetConfig(ModelConfig):
    name: str | None = None
    """What responses call the model. `model`, if left out."""
    scorer: Literal["auto", "tree", "branch"] = "auto"
    autoscaling: TargetAutoscaling | None = None
    budget_tokens: PositiveInt | None = None
    """Decision work inside the engine at once. If left out, the engine's largest step."""
    shared_step_tokens: PositiveInt | None = None
    """Prefill in a step that also generates, while there are decisions to make."""
    tool_parser: str | None = None
    """One of vLLM's tool call parsers."""
    chat_template: str | None = None
    """For chat, in place of the model's: a file, or the template itself."""
    chat_template_kwargs: dict[str, Any] = Field({})
    """For chat, unless a request gives others."""
    adapters: dict[_Name, _Name] = Field({})
    """By the name that a request's `model` gives: a LoRA adapter's Hugging Face name or folder."""

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        if self.served_name in self.adapters:
            raise ValueError(f"adapters: {self.served_name} is the model's own name")
        return self

    @property
    def served_name(self) -> str:
        return self.name or self.model


class DraftConfig(ModelConfig):
    autoscaling: DraftAutoscaling | None = None
    standby_on_gpu: bool = False
    """On a GPU, it sleeps until a request asks for it: a cascade, or `speculation: true`."""

    def with_scaling_to_zero(self) -> Self:
        scaling = self.autoscaling or DraftAutoscaling(max_replicas=self.num_replicas)
        return self.model_copy(
            update={"autoscaling": scaling.model_copy(update={"min_replicas": 0})}
        )


class EmbedderConfig(Replicated):
    model: str = Field(min_length=1)
    """A sentence-transformers model: a Hugging Face name, or a folder."""
    revision: str | None = None
    num_gpus: float = Field(0, ge=0, le=1)
    num_cpus: NonNegativeFloat = 0
    """For each replica. With none reserved, it shares the cores of the others."""
    autoscaling: EmbedderAutoscaling | None = None


class RouterConfig(Replicated):
    autoscaling: RouterAutoscaling | None = None
    num_cpus: NonNegativeFloat = 0
    max_queued_tokens: PositiveInt = 16_000_000
    """Work accepted and not yet answered. Past it, requests get 429."""
    direct_ingress: bool = False
    """It listens at the address of `http_options` itself, in place of Serve's proxy."""


class AppConfig(ClosedModel):
    target: TargetConfig
    draft: DraftConfig | None = None
    embedder: EmbedderConfig | None = None
    speculation: SpeculationOptions = SpeculationOptions()
    router: RouterConfig = RouterConfig()
    limits: Limits = Limits()
    timeout_ms: int = Field(600_000, gt=0, le=MAX_TIMEOUT_MS)
    cors_origins: list[str] = Field([])
    allow_anonymous: bool = False
    """Serve other hosts even without an API key."""

    @classmethod
    def from_args(cls, args: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(dict(args))
        except ValidationError as error:
            raise ConfigError(f"in the application's args, {explain(error)}") from None
