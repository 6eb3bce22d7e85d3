"""The plan's checks of jobs that cannot fit the card or the host.

The host is the machine apart from its GPU, so its memory is RAM. Too little of it can stop a job. Too little
memory on the card gives only a warning, and none where the card or the model cannot be sized.
"""

from contextlib import suppress
from dataclasses import replace

from gratbench.config import ModelConfig
from gratbench.config.training import TrainingConfig
from gratbench.engines.weights import settings_at_hand
from gratbench.errors import BadInput, Fault, NotHere
from gratbench.hardware.machine import WSL, free_memory_bytes, is_wsl
from gratbench.hardware.nvml import Cards, first_of
from gratbench.metrics import GIB
from gratbench.models.described import architecture_of, settings_of
from gratbench.models.source import short_name
from gratbench.processes.causes import MORE_HOST_MEMORY
from gratbench.sizing.layout import Layout
from gratbench.sizing.memory import Range, kv_bytes, weights_bytes
from gratbench.sizing.scenario import Device, Scenario, verdict_of
from gratbench.sizing.serving_fit import ONE_CARD, serving_fit
from gratbench.sizing.training import training_bytes, training_device_bytes

_CUDA_PROCESSES_BYTES = 4 * GIB  # an allowance for torch, CUDA's libraries and the compilers
WILL_NOT_FIT = "will not fit"  # `tune` spends no start on a job whose warning has these words
_MAY_NOT_FIT = "may not fit"
_FREE_SOME = "free some, or raise the limit of the container or job"


def memory_fault(
    profile: str,
    cards: Cards,
    model: ModelConfig,
    precision: str,
    *,
    with_headroom: bool = False,
    replicas: int = 1,
) -> Fault | None:
    """Returns a Fault if the host has too little free memory for a job.

    Under the GPU profile, the weights only pass through the host on their way to the card. They are then
    counted only if `with_headroom` is set.
    """
    if profile == "gpu" and not cards:  # the job will run on another machine
        return None
    needed = _CUDA_PROCESSES_BYTES if profile == "gpu" else 0
    counts_weights = profile == "cpu" or with_headroom
    if counts_weights and (architecture := architecture_of(settings_at_hand(model))):
        with suppress(BadInput):
            needed += weights_bytes(architecture, precision)
    needed *= replicas
    free = free_memory_bytes()
    if free >= needed:
        return None
    cause = f"the host has {free / GIB:.1f} GiB of memory free, and "
    if profile == "gpu" and free < _CUDA_PROCESSES_BYTES:  # no smaller model would help
        return Fault(f"{cause}any job on a card needs {_CUDA_PROCESSES_BYTES / GIB:.1f}", _FREE_SOME)
    needs = "may need" if with_headroom else "needs"
    subject = short_name(model.id) if replicas == 1 else f"{replicas} replicas of {short_name(model.id)}"
    return Fault(f"{cause}{subject} {needs} {needed / GIB:.1f}", MORE_HOST_MEMORY)


def require_memory(profile: str, cards: Cards, model: ModelConfig, precision: str) -> None:
    """Raises NotHere if the host has too little free memory for the job."""
    if fault := memory_fault(profile, cards, model, precision):
        raise NotHere(str(fault))


def host_warnings(
    profile: str, cards: Cards, model: ModelConfig, precision: str, replicas: int = 1
) -> list[str]:
    """Each replica is counted whole. Some engines share the weights' file, so this only warns."""
    warnings = []
    if fault := memory_fault(profile, cards, model, precision, with_headroom=True, replicas=replicas):
        warnings.append(str(fault))
    if is_wsl():
        warnings.append(str(WSL))
    return warnings


def draft_bytes(model: ModelConfig, precision: str, kv_precision: str, load: Scenario) -> int:
    """Returns the size of a draft model's weights and KV cache, or 0 if the model cannot be sized."""
    architecture = architecture_of(settings_of(model))
    if not architecture:
        return 0
    try:
        cache = kv_bytes(architecture, load.seq_len, load.concurrency, kv_precision)
        return weights_bytes(architecture, precision) + cache
    except BadInput:
        return 0


def fit_warnings(
    cards: Cards,
    model: ModelConfig,
    precision: str,
    kv_precision: str,
    load: Scenario,
    layout: Layout = ONE_CARD,
    drafting_bytes: int = 0,
) -> list[str]:
    """Warns if the weights and the KV cache for `load` may not fit the cards of one engine.

    `drafting_bytes` is the memory of a draft model, which is taken to be spread over those cards.
    """
    card = first_of(cards)
    architecture = architecture_of(settings_of(model)) if card else None
    if not (card and card.memory_bytes and architecture):
        return []
    if layout.replicas > 1 and architecture.experts:  # vLLM then splits the experts over its ranks
        return []
    device = Device(card.name, card.memory_bytes)
    try:
        fit = serving_fit(architecture, device, load, precision, kv_precision, replace(layout, replicas=1))
    except BadInput:
        return []
    if fit.needed_bytes is None:
        return []
    draft_share = drafting_bytes // layout.cards_per_model
    needed = Range(fit.needed_bytes.low + draft_share, fit.needed_bytes.high + draft_share)
    fits = verdict_of(needed, load.utilization * card.memory_bytes)
    if fits == "yes":
        return []
    verdict = _MAY_NOT_FIT if fits == "tight" else WILL_NOT_FIT
    subject = "the model with its draft model" if drafting_bytes else "the model"
    where = " on a card" if layout.cards_per_model > 1 else ""
    return [
        f"{subject} {verdict}: {load.concurrency} × {load.seq_len:,} tokens "
        f"need {needed.low / GIB:.1f} to {needed.high / GIB:.1f} GiB{where}, of "
        f"{load.utilization * card.memory_bytes / GIB:.1f}; `gratbench fit` shows what does"
    ]


def training_fit_warnings(cards: Cards, model: ModelConfig, training: TrainingConfig) -> list[str]:
    """Warns if training may not fit the card when every row has `seq_len` tokens."""
    card = first_of(cards)
    architecture = architecture_of(settings_of(model)) if card else None
    if not (card and card.memory_bytes and architecture):
        return []
    recipe = {
        key: getattr(training, key) for key in ("method", "backend", "batch", "seq_len", "rank", "optimizer")
    }
    try:
        allocated = training_bytes(architecture, **recipe, checkpointing=training.checkpointing != "none")
    except BadInput:
        return []
    needed = training_device_bytes(allocated.total)
    if needed.high <= card.memory_bytes:
        return []
    verdict = _MAY_NOT_FIT if needed.low <= card.memory_bytes else WILL_NOT_FIT
    return [
        f"training {verdict} with full rows: "
        f"{training.batch} × {training.seq_len:,} tokens need {needed.low / GIB:.1f} to "
        f"{needed.high / GIB:.1f} GiB, of {card.memory_bytes / GIB:.1f}; `gratbench fit` shows what does"
    ]
