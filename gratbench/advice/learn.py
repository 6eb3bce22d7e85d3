"""`advise --from`: a card's measured speeds, and the engine's overheads fitted to its serving points.

An overhead is a constant of the simulated engine, such as the time to launch a kernel. A probe is one run of
the bandwidth stage, and a pin is a saved baseline.
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from gratbench.advice.fit import SAME_MEMORY_WITHIN
from gratbench.baseline.pin import PinnedPoint
from gratbench.baseline.pin_store import load_baseline
from gratbench.engines.description import Description
from gratbench.engines.registry import ENGINES
from gratbench.engines.stored import description_as_run
from gratbench.errors import BadInput, JobFailed
from gratbench.formatting import counted
from gratbench.hardware.catalogue import find_card
from gratbench.load.schedule import arrivals
from gratbench.models.source import model_config
from gratbench.paths import user_path
from gratbench.record import Record
from gratbench.results import load_results
from gratbench.sizing.doubts import MEASURED_KERNELS
from gratbench.sizing.layout import Layout
from gratbench.sizing.links import interconnect_at
from gratbench.sizing.predict import LARGEST_ERROR, Setup, simulate
from gratbench.sizing.scheduler import Traffic, steady_requests
from gratbench.sizing.shapes import Shapes
from gratbench.sizing.step import HOST_COSTS, Errors, Gpu, Tried, catalogued_gpu, gpu_of_generation
from gratbench.stages.bandwidth import Bandwidth
from gratbench.stages.prediction import setup_of
from gratbench.stages.serving import Serving

_FIGURE_WEIGHTS = {"mean_tpot_ms": 1, "mean_ttft_ms": 0.5, "output_throughput": 1}  # TTFT is noisier
FIGURES = tuple(_FIGURE_WEIGHTS)
# Each key is a group of constants that one factor scales together. Each value says how firmly that factor is
# held at 1: at 0.05, the factor is doubled only to remove errors of more than 3.5%. The card's shares are
# known best, and so are held most firmly.
_FITTED: dict[tuple[str, ...], float] = {
    ("kernel_us",): 0.1,
    ("stream_us",): 0.3,
    ("matmul_share", "attention_share"): 0.5,
    ("cache_share",): 0.5,
    # A slow CPU raises all the host's costs. Each also has a factor of its own, which moves as far as the
    # points tell that cost from the others: prompts of several lengths tell `tokenize_us` from `reply_ms`.
    HOST_COSTS: 0.05,
    **{(cost,): 0.025 for cost in HOST_COSTS},
}
# The constants of a kernel that the points ran are fitted too, unless we have measured that kernel.
_KERNEL_CONSTANTS = {"read_share": 0.1, "compute_share": 0.05, "least_tokens": 0.03, "start_us": 0.02}
_NO_POINT = "no vLLM point with synthetic prompts, on one card and without speculation or offload"
_LEAST_POINTS = 3  # fewer points say too little about the errors to narrow the ranges
_MOST_POINTS = 24  # each adds up to a few seconds to the fit
# Least squares would let one odd point dominate the fit. So beyond this size, an error's cost grows only
# about in proportion to the error, instead of with its square.
_OUTLYING_ERROR = 0.05
_FACTOR_BOUNDS = (0.1, 20)
_POOR_FIT = 0.02  # a mean error above this is worth a second search
# A prediction's range starts from the error that this share of the fitted points stay within.
_ERROR_QUANTILE = 0.8
# That error is multiplied by this margin, as other loads are predicted less well than the fitted ones.
_ERROR_MARGIN = 1.5
# However good the fit is, a range is never narrower than this.
_LEAST_ERRORS = Errors(tpot=0.08, ttft=0.15)
_USABLE_MEMORY_SHARE = 0.98  # NVML's total includes a few percent that the driver keeps


@dataclass(frozen=True)
class _StoredPoint:
    """A point of any stage, as it was read from a sweep or a pin."""

    stage: str
    point: PinnedPoint
    # The model's config.json and its shapes, which a pin does not keep.
    settings: Mapping[str, Any] | None = None
    shapes: Shapes | None = None


@dataclass(frozen=True)
class MeasuredPoint:
    """A serving point that can be simulated, with the figures that the simulation should reproduce."""

    setup: Setup
    traffic: Traffic
    figures: Mapping[str, float]  # each of FIGURES, as measured


def learn(source: str | Path) -> Gpu:
    """Returns the card on which a sweep or a pin was measured, with overheads fitted to its points."""
    stored = _read(source)
    if stored and all(measured.point.imported for measured in stored):
        raise BadInput(
            f"--from {source}: its Records were imported, and do not say which card and precision they "
            "measured. Give a sweep that gratbench ran"
        )
    measurements = [measured for measured in stored if measured.point.config.get("profile") == "gpu"]
    gpu = _measured_gpu(source, measurements)
    if samples := _samples(measurements, gpu):
        stride = math.ceil(len(samples) / _MOST_POINTS)
        samples = samples[::stride]
        fitted = fit_overheads(gpu, samples)
        points = counted(len(samples), "vLLM point")
        return replace(fitted, basis=f"{gpu.basis}, with overheads fitted to {points} of {source}")
    if not _bandwidth_probes(measurements):
        raise BadInput(f"--from {source}: it has no bandwidth stage, and {_NO_POINT}")
    return replace(gpu, basis=f"{gpu.basis}; {source} has {_NO_POINT}")


def measured_points(source: str | Path, gpu: Gpu) -> list[MeasuredPoint]:
    """Returns the points of a sweep or a pin that can be simulated, as if they had run on `gpu`."""
    return _samples(_read(source), gpu)


def _samples(measurements: Sequence[_StoredPoint], gpu: Gpu) -> list[MeasuredPoint]:
    return [sample for measured in measurements if (sample := _sample(measured, gpu))]


def log_errors(gpu: Gpu, samples: Sequence[MeasuredPoint]) -> Any:
    """Returns log(predicted ÷ measured), with a row for each sample and a column for each of FIGURES."""
    ratios = []
    for sample in samples:
        run = simulate(replace(sample.setup, gpu=gpu), sample.traffic)
        ratios.append([getattr(run, figure) / sample.figures[figure] for figure in FIGURES])
    return np.log(ratios)


def _read(source: str | Path) -> list[_StoredPoint]:
    if user_path(source).is_dir():
        return [_stored_point(record) for record in load_results(source).records if record.status == "ok"]
    try:
        stages = load_baseline(source).pin.stages
    except BadInput as error:
        raise BadInput(f"--from takes a sweep's folder or a pin: {error}") from None
    return [_StoredPoint(stage, point) for stage, points in stages.items() for point in points]


def _stored_point(record: Record) -> _StoredPoint:
    details = record.details
    return _StoredPoint(
        record.stage, PinnedPoint.of(record), details.get("architecture"), details.get("shapes")
    )


def _bandwidth_probes(measurements: Sequence[_StoredPoint]) -> list[PinnedPoint]:
    return [measured.point for measured in measurements if measured.stage == Bandwidth.name]


def _measured_gpu(source: str | Path, measurements: Sequence[_StoredPoint]) -> Gpu:
    """Returns the card at the speeds of its latest complete probe, or else at the catalogue's."""
    name = _card_name(source, measurements)
    card = find_card(name, measurements[-1].point.environment.get("card_memory_bytes"))
    catalogued = catalogued_gpu(card) if card else None
    for probe in reversed(_bandwidth_probes(measurements)):
        if gpu := _probed_gpu(probe, name, catalogued):
            return _with_probed_link(gpu, probe)
    if catalogued is None:
        raise BadInput(f"--from {source}: {name} is not in the catalogue, so it needs the bandwidth stage")
    return catalogued


def _card_name(source: str | Path, measurements: Sequence[_StoredPoint]) -> str:
    names: set[str] = {name for measured in measurements if (name := measured.point.environment.get("card"))}
    if len(names) != 1:
        cards = f"several cards ({', '.join(sorted(names))})" if names else "no GPU"
        raise BadInput(f"--from {source}: its valid Records were measured on {cards}")
    return names.pop()


def _probed_gpu(probe: PinnedPoint, name: str, catalogued: Gpu | None) -> Gpu | None:
    """Returns None if the probe lacks a figure that the catalogue cannot fill in."""
    tflops = {}
    for precision in ("bf16", "fp8", "nvfp4"):
        if speed := probe.mean(f"{precision}_tflops"):
            tflops[precision] = speed
    gbps = max(probe.mean("read_gbps") or 0, probe.mean("copy_gbps") or 0)
    if not gbps or "bf16" not in tflops:
        return None
    tflops["fp16"] = tflops["bf16"]
    memory = round(_USABLE_MEMORY_SHARE * (probe.environment.get("card_memory_bytes") or 0))
    if catalogued:
        name = catalogued.name
        tflops = {**catalogued.tflops, **tflops}
        if not memory or math.isclose(memory, catalogued.memory_bytes, rel_tol=SAME_MEMORY_WITHIN):
            memory = catalogued.memory_bytes
    if not memory:
        return None
    capability = catalogued.capability if catalogued else _capability(probe)
    return replace(
        gpu_of_generation(name, memory, gbps, tflops, capability),
        interconnect=catalogued.interconnect if catalogued else None,
        basis="the card's measured bandwidth and FLOP/s",
    )


def _capability(probe: PinnedPoint) -> float | None:
    """Returns 8.9 for a card that was recorded as sm_89."""
    digits = re.fullmatch(r"sm_(\d+)", probe.environment.get("capability") or "")
    return int(digits[1]) / 10 if digits else None


def _with_probed_link(gpu: Gpu, probe: PinnedPoint) -> Gpu:
    all_reduce_gbps = probe.mean("all_reduce_gbps")
    if not all_reduce_gbps:
        return gpu
    usual = gpu.interconnect or interconnect_at(all_reduce_gbps)
    return replace(gpu, interconnect=usual.as_measured(all_reduce_gbps, probe.config["bandwidth.cards"]))


def _sample(measured: _StoredPoint, gpu: Gpu) -> MeasuredPoint | None:
    """Returns None for a point that cannot be simulated from its config and its mean figures."""
    point = measured.point
    config = point.config
    if measured.stage != Serving.name or not _is_plain_load(config):
        return None
    prompt = point.mean("mean_input_len")
    reply = point.mean("mean_output_len")
    figures = {name: point.mean(name) or 0 for name in FIGURES}
    if not prompt or not reply or not all(figures.values()) or point.mean("prefix_cache_hit_tokens"):
        return None
    description = description_as_run(config, point.environment)
    if point.no_ceiling or description.why_no_prediction or description.unsimulated:
        return None
    if config.get("engine.speculate") or point.mean("spec_decode_acceptance_length"):
        return None
    if not _is_one_model_on_one_card(point, description):  # the link would be taken for an overhead
        return None
    if point.load not in ("steady", "counted"):
        return None
    traffic = _traffic(point, round(prompt), round(reply))
    try:
        settings = measured.settings or model_config(config["model.id"])
        kv_precision = point.environment.get("kv_cache_precision")
        setup = setup_of(config, description, settings, gpu, kv_precision, measured.shapes)
        setup.pools(traffic)  # called only because it raises if the card cannot hold a request
    except (BadInput, JobFailed):  # a model that is no longer at hand, or a set-up that is not simulated
        return None
    return MeasuredPoint(setup, traffic, figures)


def _is_one_model_on_one_card(point: PinnedPoint, description: Description) -> bool:
    sizes = [
        point.config.get(f"engine.{key}") for key in ("tensor_parallel", "pipeline_parallel", "replicas")
    ]
    return description.layout == Layout() and all((size or 1) == 1 for size in (*sizes, point.cards))


def _is_plain_load(config: Mapping[str, Any]) -> bool:
    """Tells whether single synthetic prompts that share nothing were sent to an engine that we simulate."""
    simulated_engines = [kind.name for kind in ENGINES if kind.simulated]
    if config.get("engine.name") not in simulated_engines:
        return False
    if any(config.get(f"serving.{key}") for key in ("shared_prefix_len", "trace", "system")):
        return False
    turns = config.get("serving.turns") or 1
    return bool(config.get("serving.dataset") == "synthetic" and turns == 1)


def _traffic(point: PinnedPoint, prompt: int, reply: int) -> Traffic:
    config = point.config
    rate = float(config["serving.rate"])
    users = config["serving.concurrency"]
    steady = point.load == "steady"
    if not steady:
        requests = config["serving.requests"]
    elif rate == math.inf:
        requests = steady_requests(users)
    else:
        requests = steady_requests(users=None)
    due = arrivals(requests, rate, config["serving.arrival"], config["serving.burstiness"], config["seed"])
    return Traffic([(prompt, reply)] * requests, due, users, steady=steady)


def kernel_constants(gpu: Gpu, samples: Sequence[MeasuredPoint]) -> dict[tuple[str, ...], float]:
    """Returns the constants of the kernels that the samples ran, named as in "Marlin.read_share"."""
    ran = {name for sample in samples for name in sample.setup.kernels}
    held: dict[tuple[str, ...], float] = {}
    for name in sorted(ran.intersection(gpu.kernels).difference(MEASURED_KERNELS)):
        for constant, firmness in _KERNEL_CONSTANTS.items():
            if getattr(gpu.kernels[name], constant):  # a factor cannot move a constant of 0
                held[(f"{name}.{constant}",)] = firmness
    return held


def _scaled(gpu: Gpu, constant: str, factor: float) -> Gpu:
    kernel_name, _, field = constant.rpartition(".")
    if not kernel_name:
        overheads = replace(gpu.overheads, **{field: factor * getattr(gpu.overheads, field)})
        return replace(gpu, overheads=overheads)
    kernel = gpu.kernels[kernel_name]
    kernel = replace(kernel, **{field: factor * getattr(kernel, field)})
    return replace(gpu, kernels={**gpu.kernels, kernel_name: kernel})


def fit_overheads(
    gpu: Gpu, samples: Sequence[MeasuredPoint], held: Mapping[tuple[str, ...], float] | None = None
) -> Gpu:
    """Fits the overheads and the kernels by least squares on the errors' logarithms.

    A constant that the points say nothing about stays where it is.

    `held` maps each group of constants to how firmly it is held at its present values, as in _FITTED.
    """
    from scipy.optimize import least_squares  # slow to import

    held = held or _FITTED | kernel_constants(gpu, samples)

    def scaled(factors: Any) -> Gpu:
        changed = gpu
        for constants, factor in zip(held, factors, strict=True):
            for constant in constants:
                changed = _scaled(changed, constant, float(factor))
        return changed

    def residuals(factors: Any) -> Any:
        errors = log_errors(scaled(factors), samples) * list(_FIGURE_WEIGHTS.values())
        softened = errors / (1 + (errors / _OUTLYING_ERROR) ** 2) ** 0.25
        pull_towards_one = np.log(factors) * list(held.values())
        return np.append(softened, pull_towards_one)

    def solved(start: Any) -> Any:
        # The scheduler takes whole steps, so the errors change in jumps. A large `diff_step` spans them.
        return least_squares(residuals, start, bounds=_FACTOR_BOUNDS, diff_step=0.05, max_nfev=20)

    solution = solved(np.ones(len(held)))
    if np.abs(log_errors(scaled(solution.x), samples)).mean() > _POOR_FIT:
        # The host plans while the card works, so a longer planning shows only once it sets the pace. The
        # search cannot see that from afar, so it starts again from there.
        fastest_tpot_ms = min(sample.figures["mean_tpot_ms"] for sample in samples)
        sets_the_pace = np.clip(fastest_tpot_ms / gpu.overheads.planning_ms, *_FACTOR_BOUNDS)
        slow_host = [sets_the_pace if constants == ("planning_ms",) else 1 for constants in held]
        solution = min(solution, solved(slow_host), key=lambda found: found.cost)
    fitted = scaled(solution.x)
    if len(samples) < _LEAST_POINTS:
        return fitted
    tried = Tried(
        kernels=frozenset(name for sample in samples for name in sample.setup.kernels),
        prompt=max(round(sample.traffic.mean_prompt) for sample in samples),
        streams=max(simulate(sample.setup, sample.traffic).streams for sample in samples),
        errors=_remaining_errors(fitted, samples),
    )
    return replace(fitted, tried=tried)


def _remaining_errors(fitted: Gpu, samples: Sequence[MeasuredPoint]) -> Errors:
    shares = np.abs(np.expm1(log_errors(fitted, samples)))

    def error_of(figure: str, least: float) -> float:
        usual = np.quantile(shares[:, FIGURES.index(figure)], _ERROR_QUANTILE)
        return float(np.clip(_ERROR_MARGIN * usual, least, LARGEST_ERROR))

    return Errors(
        tpot=error_of("mean_tpot_ms", _LEAST_ERRORS.tpot), ttft=error_of("mean_ttft_ms", _LEAST_ERRORS.ttft)
    )
