"""The typed schema behind Hydra. docs/config.md describes each key; conf/ overlays these defaults.

A field such as `within(5, 1, 1000)` gives its default first, and then the allowed values: see rules.py.
"""

from dataclasses import dataclass, field
from typing import Any

from gratbench.config.precisions import PRECISIONS
from gratbench.config.quality import QualityConfig, SelectionConfig
from gratbench.config.rules import choice, one_of, positive, within
from gratbench.config.serving import MOST_TOKENS, ServingConfig
from gratbench.config.sweep import AUTO, LauncherConfig, MlflowConfig, ReportConfig, ToleranceConfig
from gratbench.config.training import TrainingConfig

UNKNOWN_PRECISION = "unknown"  # the precision of a server or a model tag that the user did not describe
MOST_SEED = 2**32 - 1
_MOST_IN_LAYOUT = 64  # more cards than one machine has


@dataclass
class ModelConfig:
    id: str = "Qwen/Qwen3-8B"
    revision: str | None = None
    weights: str = one_of("real", "random")
    tokenizer: str | None = None
    checkpoints: dict[str, str] = field(default_factory=dict)  # a ready-made checkpoint, by precision


@dataclass
class EngineConfig:
    name: str = "vllm"  # one of engines/registry.py
    url: str | None = None
    urls: list[str] | None = None  # several endpoints that share one load, in place of `url`
    api_key_env: str = "OPENAI_API_KEY"
    headers: dict[str, Any] = field(default_factory=dict)  # the user's own, for an endpoint; all are secrets
    extra_body: dict[str, Any] = field(default_factory=dict)  # the user's own fields of each request
    served_model: str | None = None
    adapter: str | None = None  # a LoRA adapter, which is loaded and then asked for
    hardware: str | None = None  # an endpoint's hardware in the user's words; "local" is this machine
    executable: str | None = None
    args: Any = field(default_factory=list)  # a list, or one string that is split as a shell would
    command: Any = None  # the command line of engine=command, read as `args` is
    image: str | None = None  # the engine then runs in a container of this image
    container_runtime: str | None = choice(None, ("docker", "podman"))  # null chooses one that is installed
    container_args: Any = None  # more flags for `docker run`, read as `args` is
    max_model_len: int = within(8192, 2, 10 * MOST_TOKENS)
    gpu_memory_utilization: float = within(0.9, 0.01, 1)
    # For these three keys null means 1, and a typed 1 is stored as null. So both give the same ids.
    tensor_parallel: int | None = within(None, 1, _MOST_IN_LAYOUT)
    pipeline_parallel: int | None = within(None, 1, _MOST_IN_LAYOUT)
    replicas: int | None = within(None, 1, _MOST_IN_LAYOUT)
    slots: int = within(8, 1, 256)
    batching: bool = True
    converter: str | None = None
    # Speculative decoding. `speculate` is stored as true where gratbench adds the flags, and else as null.
    speculate: bool | None = None
    draft_model: str | None = None  # null drafts from n-grams
    draft_tokens: int | None = within(None, 1, 64)
    start_timeout_s: float = positive(1200.0)

    @property
    def endpoints(self) -> list[str]:
        """Returns the URLs of the servers that already run, from whichever key gives them."""
        return [self.url] if self.url else self.urls or []


@dataclass
class Variant:
    """What one start of an engine serves."""

    profile: str
    model: ModelConfig
    precision: str
    kv_precision: str
    engine: EngineConfig


@dataclass
class SweepKeys:
    """These keys belong to a whole sweep, and so cannot be swept."""

    starts: int = within(1, 1, 100)  # how many times each engine is launched afresh
    shared_gpu: bool = False  # if true, other users of the card do not make a job invalid
    baseline: str | None = AUTO
    gates: list[str] | None = None  # the metrics on which a comparison can fail; null takes the usual ones
    tolerance: ToleranceConfig = field(default_factory=ToleranceConfig)
    report: ReportConfig = field(default_factory=ReportConfig)
    output_dir: str | None = None
    mlflow: MlflowConfig = field(default_factory=MlflowConfig)
    launcher: LauncherConfig = field(default_factory=LauncherConfig)
    selection: SelectionConfig = field(default_factory=SelectionConfig)


@dataclass
class Config(SweepKeys):
    """Holds the shared keys. stages/registry.py adds the sections that only one stage reads."""

    profile: str = one_of("gpu", "cpu")
    stages: list[str] = field(default_factory=lambda: ["bandwidth", "vram", "serving", "quality", "training"])
    model: ModelConfig = field(default_factory=ModelConfig)
    precision: str = one_of(*PRECISIONS, UNKNOWN_PRECISION)  # of the weights
    # The precision of the KV cache, which holds the attention state of the requests in progress.
    kv_precision: str = one_of("auto", "bf16", "fp16", "fp8", "q8_0", "q4_0")
    engine: EngineConfig = field(default_factory=EngineConfig)
    serving: ServingConfig = field(default_factory=ServingConfig)
    quality: QualityConfig = field(default_factory=QualityConfig)
    training: TrainingConfig = field(default_factory=TrainingConfig)
    repeats: int = within(5, 1, 1000)
    seed: int = within(0, 0, MOST_SEED)
