"""Which model, precision and layout to serve for a load: every candidate predicted, and one picked."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

from gratbench.advice.candidate import (
    MOST_USERS,
    Proposal,
    Trial,
    burst_ttft_ms,
    highest_rate,
    most_users,
    propose,
    tried_four_bits,
)
from gratbench.advice.cards import CardSet, Sizes, card_set
from gratbench.advice.deployment import Deployment, Load
from gratbench.advice.gpu import gpu_of
from gratbench.advice.layouts import Ranking, rank_layouts, slowness
from gratbench.advice.model import NamedModel, read_model
from gratbench.advice.options import choices, count, length, number, share
from gratbench.advice.reasons import cautions, roomiest, why_nearest_falls_short, why_nothing_fits, why_picked
from gratbench.config.precisions import nominal_bits
from gratbench.config.serving import MOST_TOKENS
from gratbench.errors import BadInput
from gratbench.hardware.catalogue import size_note
from gratbench.models.source import presets
from gratbench.sizing.architecture import CannotSize
from gratbench.sizing.memory import kv_bytes, weights_bytes
from gratbench.sizing.predict import Predicted
from gratbench.sizing.step import Gpu

PRECISIONS = ("bf16", "fp16", "fp8", "nvfp4", "awq", "mxfp4")
_FOUR_BITS = ("nvfp4", "awq")  # the 4-bit formats to which any model can be quantized
KV_PRECISIONS = ("auto", "fp8")
# Requests per second. A rate outside these bounds is most likely a typing mistake.
_LOWEST_RATE = 0.001
_HIGHEST_RATE = 100_000
_NO_FP8_CACHE = (
    "An FP8 cache is tried by default only on a card with FP8 tensor cores: "
    "--kv-precision auto,fp8 predicts one."
)


@dataclass(frozen=True)
class Advice:
    pick: int | None  # an index into `candidates`
    nearest: int | None  # the candidate that comes nearest to the limits, where there is no pick
    tied: tuple[int, ...]  # the candidates that the ranges cannot tell from the pick, or from the nearest
    reason: str
    ranking: Ranking | None  # of the layouts of the pick, or else of the best of the rest; None on one card
    most_users: int | None  # how many users the pick would carry within the limits
    highest_rate: float | None  # the highest rate within the limits; None unless the load is a rate
    # The mean TTFT of the pick, or else of the best of the rest, if all users send at the same moment.
    burst_ttft_ms: Predicted | None
    gpu: str
    cards: int
    link: str | None  # the link between the cards, if there are several and it is known
    # Where the card's speeds come from: the catalogue, or a measurement.
    basis: str
    load: Load
    limits: dict[str, float]
    candidates: tuple[Proposal, ...]  # the largest model first, and then the widest, then the fastest layout
    notes: tuple[str, ...]


def advise(
    models: str | Path | Sequence[str | Path] = (),
    *,
    input_len: int | str,
    output_len: int | str,
    concurrency: int | None = None,
    rate: float | None = None,
    gpu: str | None = None,
    ttft_ms: float | None = None,
    tpot_ms: float | None = None,
    precision: str | Sequence[str] | None = None,
    kv_precision: str | Sequence[str] | None = None,
    measured: str | Path | None = None,
    shared_prefix_len: int | str | None = None,
    attainment: float | str | None = None,
    memory_gib: float | None = None,
    bandwidth_gbps: float | None = None,
    tp: Sizes = None,
    pp: Sizes = None,
    replicas: Sizes = None,
    link_gbps: float | None = None,
) -> Advice:
    """Returns what `gratbench advise --json` gives, with its defaults and checks. `measured` is `--from`."""
    load = _load(input_len, output_len, concurrency, rate, shared_prefix_len, attainment)
    given = {"ttft_ms": number("--ttft-ms", ttft_ms), "tpot_ms": number("--tpot-ms", tpot_ms)}
    limits = {key: limit for key, limit in given.items() if limit}
    if load.attainment and not limits:
        raise BadInput("--attainment is the share of requests that meet a limit: give --ttft-ms or --tpot-ms")
    precisions = choices("--precision", precision, PRECISIONS)
    kv_precisions = choices("--kv-precision", kv_precision, KV_PRECISIONS)
    names = _model_names(models)
    cards = card_set(gpu, tp, pp, replicas, link_gbps)
    memory_gib = number("--memory-gib", memory_gib)
    card = gpu_of(cards, memory_gib, number("--bandwidth-gbps", bandwidth_gbps), measured)

    def tried(names: list[str], precisions: list[str]) -> list[Trial]:
        deployments = _deployments(names, card, cards, precisions, kv_precisions)
        return [Trial(deployment, propose(deployment, load, limits)) for deployment in deployments]

    trials = tried(names, precisions)
    if not precisions:
        for name in _worth_four_bits(names, trials, load):
            trials += tried([name], _usable(_FOUR_BITS, card))
    trials.sort(key=lambda trial: (_order(trial.deployment), slowness(trial.proposal, load)))
    notes = _model_warnings(trials)
    if cards.name and not (memory_gib or measured) and (note := size_note(cards.name)):
        notes.append(f"{note}.")
    if not kv_precisions and "fp8" not in _usual_caches(card):
        notes.append(_NO_FP8_CACHE)
    return _advice(trials, cards.count, load, limits, notes)


def _advice(
    trials: Sequence[Trial], cards: int, load: Load, limits: dict[str, float], notes: list[str]
) -> Advice:
    """Picks the first trial that meets the limits, and explains the choice."""
    candidates = tuple(trial.proposal for trial in trials)
    gpu = trials[0].deployment.gpu
    pick = next((index for index, candidate in enumerate(candidates) if candidate.meets), None)
    nearest = users = rate = None
    tied: list[int] = []
    if pick is not None:
        best = pick
        picked = trials[pick].deployment
        users = most_users(picked, load, limits)
        rate = highest_rate(picked, load, limits)
        tied = _tied_with_pick(candidates, pick)
        reason = why_picked(candidates, pick, tied, limits)
        notes = notes + cautions(picked, load, users)
    elif (nearest := _nearest(candidates)) is not None:
        best = nearest
        tied = _tied_with_nearest(candidates, nearest)
        reason = why_nearest_falls_short(candidates, nearest, tied, limits)
    else:
        best = roomiest(candidates, load)
        reason = why_nothing_fits(candidates, load)
    return Advice(
        pick=pick,
        nearest=nearest,
        tied=tuple(tied),
        reason=reason,
        ranking=rank_layouts(trials, best, load),
        most_users=users,
        highest_rate=rate,
        burst_ttft_ms=burst_ttft_ms(trials[best], load),
        gpu=gpu.name,
        cards=cards,
        link=gpu.interconnect.label if cards > 1 and gpu.interconnect else None,
        basis=gpu.basis,
        load=load,
        limits=limits,
        candidates=candidates,
        notes=tuple(notes),
    )


def _nearest(candidates: Sequence[Proposal]) -> int | None:
    """Returns the index of the candidate that exceeds its limits by the least, or None if none fits."""
    maybes = [index for index, candidate in enumerate(candidates) if candidate.verdict == "maybe"]
    if maybes and all(candidates[index].speed_unknown for index in maybes):
        return maybes[0]  # every candidate with figures fails for certain
    limit_shares = {}
    # An overloaded candidate has no latencies to exceed a limit, so its share alone would flatter it.
    for index in maybes or range(len(candidates)):
        if limit_share := candidates[index].limit_share:
            limit_shares[index] = limit_share
    if not limit_shares:
        return None
    return min(limit_shares, key=lambda index: limit_shares[index])


def _tied_with_nearest(candidates: Sequence[Proposal], nearest: int) -> list[int]:
    """Returns the other candidates with the same verdict that may lie as near to the limits."""
    farthest = candidates[nearest].limit_share or 0
    tied = []
    for index, candidate in enumerate(candidates):
        is_rival = index != nearest and candidate.verdict == candidates[nearest].verdict
        if is_rival and candidate.least_limit_share and candidate.least_limit_share <= farthest:
            tied.append(index)
    return tied


def _tied_with_pick(candidates: Sequence[Proposal], pick: int) -> list[int]:
    """Returns the pick's model in the other formats of as many bits that qualify, and may be as fast."""
    picked = candidates[pick]
    tied: dict[str, int] = {}
    for index, other in enumerate(candidates):
        is_other_format = other.model == picked.model and other.precision != picked.precision
        has_as_many_bits = nominal_bits(other.precision) == nominal_bits(picked.precision)
        if other.meets and is_other_format and has_as_many_bits and _tpots_overlap(other, picked):
            tied.setdefault(other.precision, index)
    return list(tied.values())


def _tpots_overlap(one: Proposal, other: Proposal) -> bool:
    if not (one.mean_tpot_ms and other.mean_tpot_ms):
        return False
    return one.mean_tpot_ms.low <= other.mean_tpot_ms.high and other.mean_tpot_ms.low <= one.mean_tpot_ms.high


def _model_warnings(trials: Sequence[Trial]) -> list[str]:
    warnings = []
    for trial in trials:
        model = trial.deployment.model
        warnings += [f"{model.name}: {warning}." for warning in model.warnings]
        if why := model.arch.speed_unknown:
            warnings.append(f"{model.name}: only its memory is predicted, as {why}.")
    return list(dict.fromkeys(warnings))


def _model_names(models: str | Path | Sequence[str | Path]) -> list[str]:
    if isinstance(models, str | Path):
        return [str(models)]
    return list(dict.fromkeys(map(str, models)))


def _load(
    input_len: object,
    output_len: object,
    concurrency: object,
    rate: object,
    shared_prefix_len: object,
    attainment: object,
) -> Load:
    prompt = length("--input-len", input_len, MOST_TOKENS)
    reply = length("--output-len", output_len, MOST_TOKENS)
    users = count("--concurrency", concurrency, MOST_USERS)
    per_second = number("--rate", rate, _HIGHEST_RATE)
    if not prompt or not reply:
        raise BadInput("give both --input-len and --output-len, in tokens")
    if (users is None) == (per_second is None):
        raise BadInput("give either --concurrency (users at once) or --rate (requests per second)")
    if per_second and per_second < _LOWEST_RATE:
        raise BadInput(f"argument --rate: must be at least {_LOWEST_RATE}, not {rate}")
    prefix = 0
    if shared_prefix_len not in (0, "0"):
        prefix = length("--shared-prefix-len", shared_prefix_len, MOST_TOKENS) or 0
    if prefix >= prompt:
        raise BadInput(
            f"--shared-prefix-len is a part of --input-len, so it must be below {prompt:,}, not {prefix:,}"
        )
    return Load(prompt, reply, users, per_second, prefix, share("--attainment", attainment))


def _deployments(
    names: list[str], gpu: Gpu, cards: CardSet, precisions: list[str], kv_precisions: list[str]
) -> list[Deployment]:
    """Returns every way to serve the models.

    An empty list of names, precisions or KV precisions stands for the default choices.
    """
    kv_precisions = kv_precisions or _usual_caches(gpu)
    # If the user names both a model and a precision, we predict that pair even without a known checkpoint.
    asked_for = bool(names and precisions)
    deployments = []
    for name in names or presets():
        try:
            model = _servable(name)
            if not names and all(layout.refusal(model.arch) for layout in cards.layouts):
                continue  # the user did not ask for this preset
            layouts = cards.layouts_for(model.arch)
            for precision, asked_cache in product(precisions or _usual_precisions(model, gpu), kv_precisions):
                deployment = Deployment(model, gpu, precision, asked_cache)
                if not deployment.checkpoint and not asked_for:
                    continue
                used_cache = deployment.cache
                if used_cache != asked_cache and used_cache in kv_precisions:
                    continue  # the checkpoint asks for another cache precision, which is tried anyway
                deployments += [replace(deployment, layout=layout) for layout in layouts]
            # Sorting sizes the weights, which raises if the model has no such format. So the sort is inside
            # the `try`, where the error gets the model's name.
            deployments.sort(key=_order)
        except CannotSize as error:
            raise CannotSize(f"{name}: {error}") from error
    if not deployments:
        raise BadInput("no preset has these precisions and layouts: name a model")
    return deployments


def _usual_caches(gpu: Gpu) -> list[str]:
    return [cache for cache in KV_PRECISIONS if cache == "auto" or cache in gpu.tflops]


def _usual_precisions(model: NamedModel, gpu: Gpu) -> list[str]:
    if model.arch.stored:
        return [model.arch.stored]
    return _usable(("bf16", "fp8", *_FOUR_BITS), gpu)


def _usable(precisions: Sequence[str], gpu: Gpu) -> list[str]:
    """Leaves out NVFP4 on a card that has no tensor cores for it."""
    return [precision for precision in precisions if precision != "nvfp4" or precision in gpu.tflops]


def _order(deployment: Deployment) -> tuple[int, str, int, str, bool]:
    """Puts the largest model first, and its widest weights and cache first."""
    model = deployment.model
    size = weights_bytes(model.arch, deployment.precision)
    return -model.arch.parameters, model.name, -size, deployment.precision, deployment.cache != "auto"


def _worth_four_bits(names: list[str], trials: Sequence[Trial], load: Load) -> list[str]:
    """Returns the user's models that fall short, and of which we know no 4-bit checkpoint.

    Nearly every model has a 4-bit checkpoint, so 4 bits must be tried before saying that the model fails.
    """
    worth = []
    for name in names:
        candidates = [trial.proposal for trial in trials if trial.deployment.model.name == name]
        is_too_long = any(load.tokens > candidate.max_positions for candidate in candidates)
        # Of a model whose speed is unknown, 4 bits could change only whether it fits.
        suffices = any(
            candidate.fits if candidate.speed_unknown else candidate.meets for candidate in candidates
        )
        if not (is_too_long or tried_four_bits(candidates) or suffices):
            worth.append(name)
    return worth


def _servable(name: str) -> NamedModel:
    model = read_model(name)
    if not model.config:
        raise CannotSize("`advise` predicts vLLM, and a GGUF is for llama.cpp; `gratbench fit` sizes it")
    if model.own_precision in ("nf4", "int8"):
        raise CannotSize("the speed of bitsandbytes' kernels is not predicted; `gratbench fit` sizes it")
    if why := model.arch.cache_unknown:
        raise CannotSize(f"its cache is not known, as {why}; `gratbench fit` sizes its weights")
    if not kv_bytes(model.arch, seq_len=1):
        raise CannotSize(
            "`advise` predicts vLLM, which serves no model without a cache; `gratbench fit` sizes it"
        )
    return model
