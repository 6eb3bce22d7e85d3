"""Whether a model fits a card, and by which technique."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Literal

from gratbench.hardware.catalogue import find_card
from gratbench.sizing.architecture import Architecture, CannotSize
from gratbench.sizing.epoch import epoch_seconds
from gratbench.sizing.formats import is_gguf
from gratbench.sizing.memory import (
    SERVING_OVERHEAD,
    Range,
    kv_bytes,
    kv_capacity_tokens,
    kv_room_bytes,
    weights_bytes,
)
from gratbench.sizing.predict import Predicted, Setup, around
from gratbench.sizing.roofline import decode_bytes, decode_ceiling_tok_s
from gratbench.sizing.step import Gpu, catalogued_gpu
from gratbench.sizing.training import BACKENDS, METHODS, training_bytes, training_device_bytes

Fits = Literal["yes", "tight", "no"]  # tight: it depends on where in its range the overhead falls

SERVING_FORMATS = (*product(("bf16", "fp8", "nvfp4", "awq"), ("auto", "fp8")), ("q4_k_m", "auto"))


@dataclass(frozen=True)
class Device:
    name: str | None = None
    memory_bytes: int | None = None
    gbps: float | None = None


@dataclass(frozen=True)
class Scenario:
    seq_len: int
    concurrency: int = 1
    utilization: float = 0.9
    train_seq_len: int = 2048
    train_batch: int = 2

    def __post_init__(self) -> None:
        for name in ("seq_len", "concurrency", "train_seq_len", "train_batch"):
            if getattr(self, name) < 1:
                raise CannotSize(f"{name} must be at least 1, not {getattr(self, name)}")
        if not 0 < self.utilization <= 1:
            raise CannotSize(f"utilization must be above 0 and at most 1, not {self.utilization}")


@dataclass(frozen=True)
class ServingFit:
    precision: str
    kv_precision: str
    weights_bytes: int
    kv_bytes: int
    overhead_bytes: Range
    needed_bytes: Range
    decode_bytes: int
    decode_ceiling_tok_s: float | None
    kv_capacity_tokens: Range | None
    max_streams: Range | None
    verdict: Fits | None
    fits: bool | None  # true only if it fits at the top of the overhead's range


@dataclass(frozen=True)
class TrainingFit:
    method: str
    backend: str
    allocated_bytes: int | None
    needed_bytes: Range | None
    verdict: Fits | None
    reason: str | None  # why the bytes are unknown
    epoch_s: Predicted | None = None  # given a dataset and a card of the catalogue that it may fit


@dataclass(frozen=True)
class StreamSpeed:
    """Of each stream, while all decode at their full length and no prompt is prefilled."""

    precision: str
    kv_precision: str
    ceiling_tok_s: float  # reading the weights and every stream's cache
    predicted_tok_s: Predicted | None  # for vLLM's formats on a card of the catalogue


@dataclass(frozen=True)
class Fit(ServingFit):
    """The answer for the precisions asked about, and the alternatives."""

    model_type: str
    parameters: int
    active_parameters: int
    vision_parameters: int
    device: Device
    workload: Scenario
    serving: tuple[ServingFit, ...]
    training: tuple[TrainingFit, ...]
    speeds: tuple[StreamSpeed, ...]  # of the serving rows that may fit, where the bandwidth is known
    dataset: dict[str, int]  # its rows, tokens and rows_cut; empty without one
    unknown: dict[str, str]  # the reason for each figure that is None
    warnings: tuple[str, ...]


def fit(
    arch: Architecture,
    device: Device,
    workload: Scenario,
    precision: str = "bf16",
    kv_precision: str = "auto",
    row_lengths: Sequence[int] = (),
) -> Fit:
    narrow_cache = [(precision, "fp8")] if precision == arch.stored and not is_gguf(arch, precision) else []
    formats = dict.fromkeys([(precision, kv_precision), *narrow_cache, *SERVING_FORMATS])
    serving = tuple(serving_fit(arch, device, workload, *pair) for pair in formats)
    rows, gpu = [min(length, workload.train_seq_len) for length in row_lengths], _gpu(device)
    training = [training_fit(arch, device, workload, *pair) for pair in product(METHODS, BACKENDS)]
    for index, row in enumerate(training):
        if rows and gpu and row.verdict in ("yes", "tight"):
            epoch = epoch_seconds(
                arch, gpu, rows, method=row.method, backend=row.backend, batch=workload.train_batch
            )
            training[index] = replace(row, epoch_s=epoch)
    cut = sum(length > workload.train_seq_len for length in row_lengths)
    return Fit(
        **vars(serving[0]),
        model_type=arch.model_type,
        parameters=arch.parameters,
        active_parameters=arch.active_parameters,
        vision_parameters=arch.vision_parameters,
        device=device,
        workload=workload,
        serving=serving,
        training=tuple(training),
        speeds=tuple(
            _speed(arch, device.gbps, gpu, workload, row)
            for row in serving
            if device.gbps and row.verdict != "no"
        ),
        dataset={"rows": len(rows), "tokens": sum(rows), "rows_cut": cut} if rows else {},
        unknown=_unknown(device),
        warnings=_warnings(arch, workload, precision),
    )


def serving_fit(
    arch: Architecture, device: Device, workload: Scenario, precision: str, kv_precision: str
) -> ServingFit:
    weights, read = weights_bytes(arch, precision), decode_bytes(arch, precision)
    cache = kv_bytes(arch, workload.seq_len, workload.concurrency, kv_precision)
    needed = Range(weights + cache + SERVING_OVERHEAD.low, weights + cache + SERVING_OVERHEAD.high)
    tokens = streams = verdict = None
    if device.memory_bytes is not None:
        room = kv_room_bytes(arch, precision, device.memory_bytes, workload.utilization)
        tokens = kv_capacity_tokens(arch, room, workload.seq_len, kv_precision)
        streams = Range(tokens.low // workload.seq_len, tokens.high // workload.seq_len)
        verdict = _verdict(needed, device.memory_bytes * workload.utilization)
    return ServingFit(
        precision=precision,
        kv_precision=kv_precision,
        weights_bytes=weights,
        kv_bytes=cache,
        overhead_bytes=SERVING_OVERHEAD,
        needed_bytes=needed,
        decode_bytes=read,
        decode_ceiling_tok_s=None if device.gbps is None else decode_ceiling_tok_s(read, device.gbps),
        kv_capacity_tokens=tokens,
        max_streams=streams,
        verdict=verdict,
        fits=None if verdict is None else verdict == "yes",
    )


def training_fit(
    arch: Architecture, device: Device, workload: Scenario, method: str, backend: str
) -> TrainingFit:
    try:
        peak = training_bytes(
            arch, method=method, backend=backend, batch=workload.train_batch, seq_len=workload.train_seq_len
        )
    except CannotSize as error:
        return TrainingFit(method, backend, None, None, None, str(error))
    needed = training_device_bytes(peak.total)
    verdict = None if device.memory_bytes is None else _verdict(needed, device.memory_bytes)
    return TrainingFit(method, backend, peak.total, needed, verdict, None)


def _gpu(device: Device) -> Gpu | None:
    card = find_card(device.name or "")
    return catalogued_gpu(replace(card, gbps=device.gbps)) if card and device.gbps else None


def _speed(
    arch: Architecture, gbps: float, gpu: Gpu | None, workload: Scenario, row: ServingFit
) -> StreamSpeed:
    ceiling = decode_ceiling_tok_s(
        decode_bytes(arch, row.precision, workload.concurrency) + row.kv_bytes, gbps
    )
    if gpu is None or is_gguf(arch, row.precision) or row.precision in ("fp32", "nf4", "int8"):
        return StreamSpeed(row.precision, row.kv_precision, ceiling, None)
    setup = Setup(arch, gpu, row.precision, row.kv_precision)
    error, _ = setup.errors(workload.seq_len, workload.concurrency)
    speed = around([1 / setup.step()(workload.concurrency, workload.seq_len)], error)
    return StreamSpeed(
        row.precision, row.kv_precision, ceiling, replace(speed, high=min(speed.high, ceiling))
    )


def _verdict(needed: Range, available: float) -> Fits:
    if needed.high <= available:
        return "yes"
    return "tight" if needed.low <= available else "no"


def _unknown(device: Device) -> dict[str, str]:
    def reason(quantity: str) -> str:
        return (
            f"the {quantity} of {device.name} is not known" if device.name else "no card was found or named"
        )

    unknown: dict[str, str] = {}
    if device.memory_bytes is None:
        unknown |= dict.fromkeys(("kv_capacity_tokens", "max_streams", "verdict", "fits"), reason("memory"))
    if device.gbps is None:
        unknown["decode_ceiling_tok_s"] = reason("bandwidth")
    return unknown


def _warnings(arch: Architecture, workload: Scenario, precision: str) -> tuple[str, ...]:
    warnings = []
    if (longest := max(workload.seq_len, workload.train_seq_len)) > arch.max_positions:
        warnings.append(f"{longest:,} tokens is more than the model's {arch.max_positions:,} positions")
    if precision == "nf4" and arch.experts:
        warnings.append("bitsandbytes leaves the routed experts at 16 bits")
    return tuple(warnings)
