"""Splits the measured time per token into parts that add up to it, none of them negative."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

from gratbench.sizing.architecture import Architecture
from gratbench.sizing.formats import PLAIN_BITS
from gratbench.sizing.memory import kv_bytes
from gratbench.sizing.roofline import decode_bytes, decode_flops, prefill_flops, ridge_point

REPLAYED_CONTEXT = 128  # tokens; reading a longer cache is the KV part
HOST_BOUND_BELOW = 0.8  # the share of the time in which a card with work waiting ran a kernel
_MOST_NOISE = 0.1  # a replay's standard deviation, as a share of its mean
Ladder = Mapping[int, Sequence[float]]  # the ms of each repeat, by batch size
Part = float | str  # its ms, or why it is unknown


@dataclass(frozen=True)
class Roof:
    gbps: float  # measured
    catalogue_gbps: float | None
    tflops: float | None  # measured, in the precision that does the arithmetic
    catalogue_tflops: float | None
    replays: Mapping[str, Ladder]  # of a step's matmuls, attention and sampling, as far as measured


@dataclass(frozen=True)
class Point:
    precision: str
    kv_precision: str
    tpot_ms: float
    batch: float
    input_len: float
    output_len: float
    prefill_tok_s: float
    file_bytes: int | None = None  # what a dense model reads a token, where its file tells
    prefill_stall_ms: Part = "this Record does not tell prefill from decode"
    gpu_busy_share: float | str = "the GPU's utilization was not sampled"


@dataclass(frozen=True)
class Gap:
    """A part that could not be measured is None, and lies in the unexplained one."""

    tpot_ms: float
    batch: float
    weight_bytes: int
    weights_ms: float
    bandwidth_loss_ms: float | None
    kv_ms: float | None
    kernels_ms: float | None
    attention_ms: float | None
    sampling_ms: float | None
    prefill_ms: float | None
    host_ms: float | None
    unexplained_ms: float | None  # None above the ceiling, where nothing adds up
    unknown: dict[str, str]  # why a part is None
    ceiling_tok_s: float
    efficiency_catalogue: float | None
    efficiency_measured: float
    flops_per_byte: float
    bound: str | None
    prefill_share_of_measured: float | None
    prefill_share_of_catalogue: float | None
    above_ceiling: bool


def replay_precision(precision: str) -> str:
    """Quantized kernels are the engine's own, so their shapes are replayed at 16 bits."""
    return precision if precision in PLAIN_BITS else "bf16"


def explain(arch: Architecture, point: Point, roof: Roof) -> Gap:
    whole_batch = max(1, round(point.batch))
    context = round(point.input_len + point.output_len / 2)
    from_file = None if arch.experts else point.file_bytes
    weight_bytes = from_file or decode_bytes(arch, point.precision, whole_batch)
    cache_bytes = point.batch * kv_bytes(arch, context, 1, point.kv_precision)
    # Memory that is overclocked past the catalogue's figure is held against what was measured.
    catalogue_gbps = roof.catalogue_gbps if (roof.catalogue_gbps or 0) >= roof.gbps else None
    ceiling_ms = _reading_ms(weight_bytes, catalogue_gbps or roof.gbps)
    read_ms, kv_ms = _reading_ms(weight_bytes, roof.gbps), _reading_ms(cache_bytes, roof.gbps)
    flops = point.batch * decode_flops(arch, context)
    busy, stall = point.gpu_busy_share, point.prefill_stall_ms
    stalled_ms = 0.0 if isinstance(stall, str) else stall
    # The surest first, as each is only believed if it fits into what the others have left.
    parts, unknown = _fitted(
        point.tpot_ms - read_ms,
        prefill_ms=stall,
        kv_ms=kv_ms,
        # The GPU idles most in the steps that prefill, and those are counted already.
        host_ms=busy if isinstance(busy, str) else max(0.0, (1 - busy) * point.tpot_ms - stalled_ms),
        **_replayed_parts(arch, point, roof, flops, read_ms + kv_ms),
    )
    if not catalogue_gbps:
        unknown["bandwidth_loss_ms"] = (
            "the catalogue does not have this device, so the ceiling uses the measured bandwidth"
        )
    intensity = flops / (weight_bytes + cache_bytes)
    prompt = max(1, round(point.input_len))
    prefill_tflops = point.prefill_tok_s * prefill_flops(arch, prompt) / prompt / 1e12
    return Gap(
        tpot_ms=point.tpot_ms,
        batch=point.batch,
        weight_bytes=weight_bytes,
        weights_ms=ceiling_ms,
        bandwidth_loss_ms=read_ms - ceiling_ms if catalogue_gbps else None,
        **parts,
        unknown=unknown,
        ceiling_tok_s=1000 / ceiling_ms,
        efficiency_catalogue=ceiling_ms / point.tpot_ms if catalogue_gbps else None,
        efficiency_measured=read_ms / point.tpot_ms,
        flops_per_byte=intensity,
        bound=_bound(intensity, roof, busy),
        prefill_share_of_measured=_share(prefill_tflops, roof.tflops),
        prefill_share_of_catalogue=_share(prefill_tflops, roof.catalogue_tflops),
        above_ceiling=point.tpot_ms < ceiling_ms,
    )


def _share(reached: float, peak: float | None) -> float | None:
    return reached / peak if peak and reached <= peak else None


def _reading_ms(size: float, gbps: float) -> float:
    return size / gbps / 1e6


def _bound(flops_per_byte: float, roof: Roof, busy: float | str) -> str | None:
    if not isinstance(busy, str) and busy < HOST_BOUND_BELOW:
        return "host"
    if not roof.tflops:
        return None
    return "compute" if flops_per_byte > ridge_point(roof.tflops, roof.gbps) else "memory"


def _fitted(left_ms: float, **candidates: Part) -> tuple[dict[str, float | None], dict[str, str]]:
    """The parts, and why each that is None is so."""
    parts: dict[str, float | None] = dict.fromkeys([*candidates, "unexplained_ms"])
    if left_ms < 0:
        return parts, dict.fromkeys(parts, "the engine read its weights faster than our bandwidth probe did")
    unknown = {}
    for name, part in candidates.items():
        if isinstance(part, str):
            unknown[name] = part
        elif part > left_ms:
            what = "the replay" if name in ("kernels_ms", "attention_ms", "sampling_ms") else "our figure"
            unknown[name] = f"{what} was slower than the engine"
        else:
            parts[name], left_ms = part, left_ms - part
    return parts | {"unexplained_ms": left_ms}, unknown


def _replayed_parts(
    arch: Architecture, point: Point, roof: Roof, flops: float, reading_ms: float
) -> dict[str, Part]:
    """What each replay takes beyond reading its own weights or cache."""
    replayed = replay_precision(point.precision)
    weights_ms = _reading_ms(decode_bytes(arch, replayed, max(1, round(point.batch))), roof.gbps)
    cache_ms = _reading_ms(point.batch * kv_bytes(arch, REPLAYED_CONTEXT, 1, replayed), roof.gbps)
    # Narrow weights are read sooner than the replay's, so arithmetic that hid there can show.
    shown_ms = flops / roof.tflops / 1e9 - reading_ms if replayed != point.precision and roof.tflops else 0

    def beyond(replay: str, own_reading_ms: float, least_ms: float = 0) -> Part:
        if not (ladder := roof.replays.get(replay)):
            return "the matmuls stage did not measure it"
        repeats = _between(ladder, point.batch)
        if len(repeats) > 1 and (noise := stdev(repeats) / fmean(repeats)) > _MOST_NOISE:
            return f"the replay was too noisy (±{noise:.0%})"
        return max(0.0, least_ms, fmean(repeats) - own_reading_ms)

    return {
        "kernels_ms": beyond("step", weights_ms, shown_ms),
        "attention_ms": beyond("attention", cache_ms),
        "sampling_ms": beyond("sampling", 0),
    }


def _between(ladder: Ladder, batch: float) -> list[float]:
    """Linear between two rungs, and beyond the last two."""
    rungs = sorted(ladder)
    high = next((rung for rung in rungs[1:] if rung >= batch), rungs[-1])
    low = rungs[rungs.index(high) - 1]
    share = (batch - low) / (high - low) if high > low else 0
    return [max(1e-9, a + (b - a) * share) for a, b in zip(ladder[low], ladder[high], strict=True)]
