"""Whether serving a model fits one card or several, and how fast its streams can then decode.

The overhead is what the engine needs besides the weights and the KV cache. It is known only as a range, so
a verdict can be "tight" as well as "yes" or "no".
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from gratbench.sizing.architecture import Architecture
from gratbench.sizing.formats import is_gguf
from gratbench.sizing.layout import Layout
from gratbench.sizing.memory import Range, kv_bytes, kv_capacity_tokens, weights_bytes
from gratbench.sizing.predict import Predicted, Setup, around
from gratbench.sizing.roofline import decode_ceiling_tok_s
from gratbench.sizing.room import CacheRoom
from gratbench.sizing.scenario import Device, Fits, Scenario, verdict_of
from gratbench.sizing.step import Pace

ONE_CARD = Layout()
_UNPREDICTED_PRECISIONS = ("fp32", "nf4", "int8")  # the step's time is not modelled for these formats
_BEST_VERDICT_FIRST = ("yes", "tight", None, "no")


@dataclass(frozen=True)
class ServingFit:
    """The memory that serving takes in one format and one layout.

    A figure is None if it needs something that is not known: the card's memory or bandwidth, the model's
    cache, or the checkpoint's format.
    """

    precision: str
    kv_precision: str
    layout: Layout
    weights_bytes: int | None  # of one copy of the model
    kv_bytes: int | None  # of all streams
    # The next four figures are those of the fullest card.
    card_weights_bytes: int | None
    card_kv_bytes: int | None
    overhead_bytes: Range
    needed_bytes: Range | None
    # The bytes of weights for whose reading a token of a single stream waits.
    decode_bytes: int | None
    decode_ceiling_tok_s: float | None
    # What all the cards hold together.
    kv_capacity_tokens: Range | None
    max_streams: Range | None
    verdict: Fits | None
    fits: bool | None  # true only if the model fits at the top of the overhead's range


@dataclass(frozen=True)
class StreamSpeed:
    """The speed of each stream, while all decode at their full length and no prompt is prefilled."""

    precision: str
    kv_precision: str
    layout: Layout
    ceiling_tok_s: float  # if a step only read the weights and every stream's cache
    predicted_tok_s: Predicted | None
    reason: str | None = None  # why there is no prediction


@dataclass(frozen=True)
class _CardLoad:
    weights_bytes: int
    kv_bytes: int

    @property
    def total(self) -> int:
        return self.weights_bytes + self.kv_bytes


def serving_fit(
    arch: Architecture,
    device: Device,
    workload: Scenario,
    precision: str,
    kv_precision: str,
    layout: Layout = ONE_CARD,
) -> ServingFit:
    usable_bytes = int((device.memory_bytes or 0) * workload.utilization)
    room = CacheRoom(arch, precision, kv_precision, usable_bytes, layout)
    card = _fullest_card(room, workload)
    needed = Range(card.total + room.overhead.low, card.total + room.overhead.high)
    verdict = None if device.memory_bytes is None else verdict_of(needed, usable_bytes)
    if arch.cache_unknown and verdict != "no":  # the weights alone can only show that a model does not fit
        verdict = None
    tokens = streams = None
    if device.memory_bytes is not None and card.kv_bytes:
        of_a_replica = kv_capacity_tokens(layout.cache_shard(arch), room.size, workload.seq_len, kv_precision)
        tokens = Range(layout.replicas * of_a_replica.low, layout.replicas * of_a_replica.high)
        streams = room.streams_held(workload.seq_len)
    all_caches = None
    if not arch.cache_unknown:
        all_caches = kv_bytes(arch, workload.seq_len, workload.concurrency, kv_precision)
    step_bytes = layout.decode_bytes(arch, precision)
    return ServingFit(
        precision=precision,
        kv_precision=kv_precision,
        layout=layout,
        weights_bytes=weights_bytes(arch, precision),
        kv_bytes=all_caches,
        card_weights_bytes=card.weights_bytes,
        card_kv_bytes=None if arch.cache_unknown else card.kv_bytes,
        overhead_bytes=room.overhead,
        needed_bytes=None if arch.cache_unknown else needed,
        decode_bytes=step_bytes,
        decode_ceiling_tok_s=None if device.gbps is None else decode_ceiling_tok_s(step_bytes, device.gbps),
        kv_capacity_tokens=tokens,
        max_streams=streams,
        verdict=verdict,
        fits=None if verdict is None else verdict == "yes",
    )


def _fullest_card(room: CacheRoom, workload: Scenario) -> _CardLoad:
    """A cache that is not known is left out."""
    if room.arch.cache_unknown:
        return _CardLoad(max(room.weights_by_stage), kv_bytes=0)
    layout = room.layout
    streams = _streams_of_a_replica(workload, layout)
    on_cards = layout.cache_on_cards(room.arch, workload.seq_len, streams, room.kv_precision)
    stages = map(_CardLoad, room.weights_by_stage, on_cards[:: layout.tensor])
    return max(stages, key=lambda card: card.total)


def _streams_of_a_replica(workload: Scenario, layout: Layout) -> int:
    """Returns the streams of the busiest replica."""
    return math.ceil(workload.concurrency / layout.replicas)


def roomiest_first(rows: Sequence[ServingFit]) -> list[ServingFit]:
    """Sorts the layouts of one format by their verdicts, and then by the streams that they hold.

    Among equals, tensor parallelism comes first, as only that shortens the step of a single stream.
    """

    def order(row: ServingFit) -> tuple[int, ...]:
        streams = row.max_streams or Range(0, 0)
        layout = row.layout
        verdict = _BEST_VERDICT_FIRST.index(row.verdict)
        return verdict, -streams.low, -streams.high, -layout.cards_per_model, -layout.tensor, -layout.replicas

    return sorted(rows, key=order)


def stream_speed(
    arch: Architecture, device: Device, workload: Scenario, row: ServingFit
) -> StreamSpeed | None:
    """Returns None if the row does not fit, or if not even its ceiling is known."""
    if not device.gbps or arch.speed_unknown or row.verdict == "no":
        return None
    layout = row.layout
    streams = _streams_of_a_replica(workload, layout)
    batch = max(1, streams // layout.pipeline)  # a pipeline holds one batch for each stage
    cache = kv_bytes(layout.cache_shard(arch), workload.seq_len, batch, row.kv_precision)
    ceiling = decode_ceiling_tok_s(layout.decode_bytes(arch, row.precision, batch) + cache, device.gbps)
    speed = StreamSpeed(row.precision, row.kv_precision, layout, ceiling, predicted_tok_s=None)
    gpu = device.gpu()
    if gpu is None:
        return replace(speed, reason="a speed is predicted only on a card of the catalogue")
    if is_gguf(arch, row.precision) or row.precision in _UNPREDICTED_PRECISIONS:
        return replace(speed, reason="no speed is predicted for GGUF, bitsandbytes or FP32")

    setup = Setup(arch, gpu, row.precision, row.kv_precision, layout=layout)
    lucks = (0, -1, 1) if setup.rests_on_luck else (0,)
    speeds = [1 / setup.step(Pace(luck=luck))(streams, workload.seq_len) for luck in lucks]
    predicted = around(speeds, setup.errors(workload.seq_len, streams).tpot)
    return replace(speed, predicted_tok_s=replace(predicted, high=min(predicted.high, ceiling)))
