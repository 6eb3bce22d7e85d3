"""The time of one step of vLLM: a roofline, and what the engine adds. docs/advise-model.md has the formula.

The roofline is the time that reading the weights and doing the arithmetic take at the card's own speeds.
"Wide" arithmetic is in 16 bits, and "narrow" arithmetic in a quantized format such as FP8.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import NamedTuple, Self

from gratbench.hardware.catalogue import Card
from gratbench.metrics import GIB
from gratbench.sizing.architecture import Architecture, CannotSize, Matmul
from gratbench.sizing.formats import kv_bits, matrix_bytes
from gratbench.sizing.kernels import (
    HOPPER,
    Kernel,
    MatmulTime,
    Weights,
    attends_on_triton,
    kernels_of,
)
from gratbench.sizing.layout import Layout
from gratbench.sizing.links import Interconnect, interconnect_of, is_geforce
from gratbench.sizing.roofline import causal_pairs, pair_flops

READ_SHARE = 0.95  # the share of the catalogue's bandwidth that a plain read reaches on an H100 and an H200
# The share of the catalogue's FLOP/s that a large matmul reaches, where the catalogue has none. A GeForce
# card's tensor cores are throttled to half their speed, and so keep their clock. Other cards meet their
# power limit first, and so do NVFP4's tensor cores, which no card throttles.
_GEFORCE_MATMUL_SHARE = 1.0
_POWER_LIMITED_MATMUL_SHARE = 0.7
# Attention reaches more of a matmul's FLOP/s on cards other than Hopper, whose matmuls are hard to match.
_ATTENTION_SHARE_OFF_HOPPER = 0.7
# The catalogue's cards reach 75 to 390 wide FLOPs for each byte that they read. A card whose FLOP/s are not
# known is put in the middle, and may be this many times faster or slower.
_USUAL_FLOPS_PER_BYTE = 170
_FLOPS_PER_BYTE_SPREAD = 2.3
# How many kernels a plain layer launches in a step.
_LAYER_KERNELS = 14
_QUANTIZING_KERNELS = 4  # a layer has this many more if it quantizes its activations
# A layer of experts costs the host as much as this many more launches, as Triton launches its kernels from
# Python. Their time on the card is the Kernel's `start_us`.
_ROUTING_KERNELS = 20
# vLLM runs a shared expert inside the routed experts' operator, where torch.compile does not reach. So it is
# launched module by module from Python, which costs as much as this many launches.
_SHARED_EXPERT_KERNELS = 20
# This many of a layer's kernels are attention's, which run in a CUDA graph only in a step without prompts.
_ATTENTION_KERNELS = 5
_MOST_GRAPH_TOKENS = 512  # a larger step has no CUDA graph
# Up to this many streams, an API server that falls behind catches up by merging tokens.
MOST_MERGED_STREAMS = 128


@dataclass(frozen=True)
class Overheads:
    """What vLLM adds to the roofline.

    `cache_share` is assumed. benchmarks/constants.py fits the rest to Qwen3-0.6B and 8B on an H100.
    """

    # The card
    kernel_us: float = 3.7  # a kernel starting and draining, whatever it computes
    stream_us: float = 9.8  # a stream's work besides its cache: attention's set-up, and sampling
    matmul_share: float = 0.95  # of the FLOP/s of one large square matmul, for the model's own shapes
    attention_share: float = 0.54  # of the same FLOP/s, for attention over a prompt
    cache_share: float = 0.95  # of the bandwidth, for reading a paged cache
    # The engine's process on the host
    planning_ms: float = 1.85  # scheduling a step and preparing its inputs
    launch_us: float = 55  # launching a kernel outside a CUDA graph
    # The API server, which is one thread
    request_ms: float = 0.9  # parsing and templating a request
    tokenize_us: float = 2.9  # for each token of a prompt
    reply_ms: float = 4.7  # a request's way to the engine and its first token's way back, when all is idle
    # What each stream in flight adds to `reply_ms`, while the server sends tokens.
    reply_stream_us: float = 1400
    chunk_us: float = 79  # sending one token

    def intake_s(self, prompt: int) -> float:
        """Returns the time that the API server takes to pass on a request with this many prompt tokens."""
        return self.request_ms / 1e3 + prompt * self.tokenize_us / 1e6

    def on_slower_host(self, factor: float) -> Self:
        return replace(self, **{cost: factor * getattr(self, cost) for cost in HOST_COSTS})


# The overheads that a slow CPU raises.
HOST_COSTS = (
    "planning_ms",
    "launch_us",
    "request_ms",
    "tokenize_us",
    "reply_ms",
    "reply_stream_us",
    "chunk_us",
)


class Errors(NamedTuple):
    """The shares by which a prediction may be off."""

    tpot: float
    ttft: float


@dataclass(frozen=True)
class Tried:
    """The range of measured points to which the overheads were fitted, and the errors that remain."""

    kernels: frozenset[str]  # as Setup.kernels names them
    prompt: int  # the longest prompt, in tokens
    streams: float  # the most streams at once
    errors: Errors


@dataclass(frozen=True)
class Gpu:
    """The speeds that a card really reaches, and the engine's overheads on that card."""

    name: str
    memory_bytes: int
    gbps: float
    tflops: Mapping[str, float]
    overheads: Overheads = Overheads()
    # None unless `overheads` were fitted to measurements of this card.
    tried: Tried | None = None
    # Where these figures come from, in words for the user.
    basis: str = "the catalogue's figures for the card"
    capability: float | None = None  # the compute capability, which decides vLLM's kernels
    kernels: Mapping[str, Kernel] = field(default_factory=lambda: kernels_of(None))
    interconnect: Interconnect | None = None  # None if the link to other cards is not known
    flops_spread: float = 1  # the real FLOP/s may be this many times higher or lower

    def matmul_time(self, kernel_name: str, size: float, flops: float, chosen_share: float = 1) -> MatmulTime:
        """Times matrices of `size` bytes. `flops` are those of a token that passes through them all."""
        kernel = self.kernels[kernel_name]
        flops_per_s = self.tflops[kernel.cores] * 1e12 * self.overheads.matmul_share * kernel.compute_share
        return MatmulTime(
            reading_s=size / (self.gbps * 1e9 * kernel.read_share),
            token_s=flops / flops_per_s,
            least_tokens=kernel.least_tokens,
            chosen_share=chosen_share,
        )


def gpu_of_generation(
    name: str, memory_bytes: int, gbps: float, tflops: Mapping[str, float], capability: float | None
) -> Gpu:
    """Returns a card that reaches these speeds, with the kernels and the overheads of its generation."""
    on_hopper = capability == HOPPER
    overheads = Overheads() if on_hopper else Overheads(attention_share=_ATTENTION_SHARE_OFF_HOPPER)
    kernels = kernels_of(capability)
    return Gpu(name, memory_bytes, gbps, tflops, overheads, capability=capability, kernels=kernels)


def catalogued_gpu(card: Card) -> Gpu:
    tflops = {precision: _matmul_share(card, precision) * peak for precision, peak in card.tflops.items()}
    memory_bytes = round(card.memory_gib * GIB)
    gpu = gpu_of_generation(card.name, memory_bytes, READ_SHARE * card.gbps, tflops, card.compute_capability)
    return replace(gpu, interconnect=interconnect_of(card))


def described_gpu(name: str, memory_bytes: int, gbps: float) -> Gpu:
    """Returns a card of which only the memory and the nominal bandwidth are known."""
    read_gbps = READ_SHARE * gbps
    tflops = {"bf16": _USUAL_FLOPS_PER_BYTE * read_gbps / 1000}
    gpu = gpu_of_generation(name, memory_bytes, read_gbps, tflops, capability=None)
    return replace(gpu, flops_spread=_FLOPS_PER_BYTE_SPREAD, basis="the FLOP/s of a typical card")


def _matmul_share(card: Card, precision: str) -> float:
    if precision in card.matmul_share:
        return card.matmul_share[precision]
    if is_geforce(card) and precision != "nvfp4":
        return _GEFORCE_MATMUL_SHARE
    return _POWER_LIMITED_MATMUL_SHARE


class Pace(NamedTuple):
    """How a simulated machine differs from the likely one, for the ends of a range."""

    factor: float = 1  # multiplies the time of every step
    luck: int = 0  # -1 takes the slowest link and FLOP/s that may be, and 1 the fastest


@dataclass(frozen=True)
class Served:
    """What one replica runs."""

    weights: Weights
    kv_precision: str
    layout: Layout
    batch_tokens: int  # the most tokens in one batch
    even_routing: bool  # whether tokens choose all experts equally often, as with random weights


class _Group(NamedTuple):
    """What the matrices that are timed together have in common."""

    kernel: str
    chosen_share: float
    is_head: bool


class StepTime:
    """The time of a step, in seconds. Everything that does not depend on the batch is worked out once.

    Under tensor parallelism, the times are those of one card, with its exchanges. A pipeline holds one batch
    for each stage, and a step is the round in which all these batches pass all stages.
    """

    def __init__(self, served: Served, gpu: Gpu, pace: Pace) -> None:
        arch = served.weights.arch
        layout = served.layout
        overheads = gpu.overheads
        bandwidth = gpu.gbps * 1e9
        self._served = served
        self._gpu = gpu
        self._pace = pace.factor
        self._overheads = overheads
        self._flops_factor = gpu.flops_spread**pace.luck

        groups: dict[_Group, list[Matmul]] = defaultdict(list)
        for matmul in arch.matmuls:
            kernel = served.weights.kernel_name(matmul, gpu.capability, gpu.tflops)
            groups[_Group(kernel, matmul.active / matmul.count, matmul.role == "head")].append(matmul)
        times = {group: self._matmul_time(group, matmuls) for group, matmuls in groups.items()}
        body_times = [time for group, time in times.items() if not group.is_head]
        head_times = [time for group, time in times.items() if group.is_head]
        self._body_s = cache(lambda tokens: sum(time(tokens) for time in body_times))
        self._head_s = cache(lambda streams: sum(time(streams) for time in head_times))
        self._least_reading_s = sum(
            time.read_share(1) * time.reading_s * gpu.kernels[group.kernel].read_share
            for group, time in times.items()
        )

        body = {group: matmuls for group, matmuls in groups.items() if not group.is_head}
        shard = layout.cache_shard(arch) if layout.tensor > 1 else arch
        self._token_s = self._activation_bytes(body) / bandwidth
        self._stream_s = overheads.stream_us / 1e6 + 2 * shard.state_bytes / bandwidth

        kernels = arch.layers * _LAYER_KERNELS
        if any(gpu.kernels[group.kernel].quantizes_activations for group in body):
            kernels += arch.layers * _QUANTIZING_KERNELS
        starts_us = sum(gpu.kernels[group.kernel].start_us * _blocks(arch, body[group]) for group in body)
        self._fixed_s = (kernels * overheads.kernel_us + starts_us) / 1e6
        if arch.experts:
            kernels += arch.layers * _ROUTING_KERNELS
            kernels += _layers_with_shared_experts(arch) * _SHARED_EXPERT_KERNELS
        self._launch_all_s = kernels * overheads.launch_us / 1e6
        self._launch_attention_s = arch.layers * _ATTENTION_KERNELS * overheads.launch_us / 1e6

        self._attention = self._attention_times(shard)
        self._exchanges = _exchange_time(arch, layout, gpu, pace.luck)

    def _matmul_time(self, group: _Group, matmuls: Sequence[Matmul]) -> MatmulTime:
        weights = self._served.weights
        size = flops = 0.0
        for matmul in matmuls:
            on_card = matmul.count * self._served.layout.share_of(weights.arch, matmul)
            size += on_card * matrix_bytes(weights.arch, matmul, weights.precision)
            flops += on_card * 2 * matmul.weights
        time = self._gpu.matmul_time(group.kernel, size, flops / self._flops_factor, group.chosen_share)
        return replace(time, spread=1) if self._served.even_routing else time

    def _activation_bytes(self, body: Mapping[_Group, Sequence[Matmul]]) -> float:
        """Returns the bytes that norms and activations move for a token, into and out of the matmuls."""
        arch = self._served.weights.arch
        size = 0.0
        for group, matmuls in body.items():
            input_bytes = output_bytes = 2
            if self._gpu.kernels[group.kernel].quantizes_activations:
                input_bytes += 2 + 1  # an input is read once more, and written at half the width
            for matmul in matmuls:
                inputs: float = matmul.inputs
                outputs: float = matmul.outputs
                # Tensor parallelism splits the inside of a block. Every card has the hidden state whole.
                if _ends_a_block(arch, matmul):
                    inputs *= self._served.layout.share_of(arch, matmul)
                else:
                    outputs *= self._served.layout.share_of(arch, matmul)
                size += matmul.active * (input_bytes * inputs + output_bytes * outputs)
        return size

    def _attention_times(self, shard: Architecture) -> list["_AttentionTime"]:
        gpu = self._gpu
        kernel = gpu.kernels["Triton attention"] if attends_on_triton(shard, gpu.capability) else Kernel()
        plain_value_s = kv_bits(self._served.kv_precision) / 8 / (gpu.gbps * 1e9)
        value_s = plain_value_s / (self._overheads.cache_share * kernel.read_share)
        wide_flops = gpu.tflops["bf16"] * 1e12 * self._flops_factor
        flops = wide_flops * self._overheads.attention_share * kernel.compute_share
        return [
            _AttentionTime(
                least_token_s=kind.layers * kind.cached * plain_value_s,
                cached_token_s=kind.layers * kind.cached * value_s,
                pair_s=kind.layers * pair_flops(kind) / flops,
                window=kind.window,
            )
            for kind in shard.attention
        ]

    def least(self, streams: int, context: float) -> float:
        """Returns the time of only reading the weights and the caches.

        No predicted range goes below this time.
        """
        cache_s = sum(kind.least_token_s * min(context, kind.window or context) for kind in self._attention)
        return self._least_reading_s + streams * cache_s / min(max(1, streams), self._served.layout.pipeline)

    def attending(self, done: int, chunk: int) -> float:
        """Returns the time of attention for `chunk` tokens of a prompt after its first `done` tokens."""
        seconds = 0.0
        for kind in self._attention:
            pairs = causal_pairs(done + chunk, kind.window) - causal_pairs(done, kind.window)
            seconds += kind.pair_s * pairs
        return seconds

    def on_card(
        self,
        streams: int,
        context: float,
        prompt_tokens: int = 0,
        attending: float = 0,
        backlog: bool = False,
    ) -> float:
        """Returns the card's time to decode `streams` at a mean `context`, beside chunks of prompts.

        `prompt_tokens` is the length of those chunks together. `attending` is the seconds of their
        attention, as the method of that name returns them. `backlog` says that more chunks follow at once.
        """
        stages = self._served.layout.pipeline
        if stages == 1:
            return self._batch_s(streams, context, prompt_tokens, attending)
        # No batch can overtake another, so a round lasts as long as its slowest batch.
        chunks = min(stages, max(1, math.ceil(prompt_tokens / self._served.batch_tokens)))
        seconds = self._batch_s(
            math.ceil(streams / stages), context, prompt_tokens / chunks, attending / chunks
        )
        if backlog:
            return seconds
        # Each further chunk leaves the pipeline one stage later.
        return seconds + (chunks - 1) * seconds / stages

    def _batch_s(self, streams: int, context: float, prompt_tokens: float, attending: float) -> float:
        tokens = streams + prompt_tokens
        seconds: float = self._fixed_s + tokens * self._token_s + streams * self._stream_s + attending
        seconds += self._body_s(tokens) + self._head_s(streams)
        for kind in self._attention:
            cached_tokens = min(context, kind.window) if kind.window else context
            seconds += streams * kind.cached_token_s * cached_tokens
        return self._pace * (seconds + self._exchanges(tokens, streams))

    def link_share(self, streams: int, context: float, prompt_tokens: int, attending: float) -> float:
        """Returns the share of a batch's time in which the cards exchange activations."""
        exchanging_s = self._pace * self._exchanges(streams + prompt_tokens, streams)
        return exchanging_s / self._batch_s(streams, context, prompt_tokens, attending)

    def on_host(self, streams: int, prompt_tokens: int = 0) -> float:
        """Returns the time that the engine's process takes to plan and launch the step."""
        batches = min(max(1, streams), self._served.layout.pipeline)
        seconds = batches * self._overheads.planning_ms / 1e3
        if streams / batches + prompt_tokens > _MOST_GRAPH_TOKENS:
            seconds += self._launch_all_s
        elif prompt_tokens:
            seconds += self._launch_attention_s
        return self._pace * seconds

    def on_server(self, streams: int) -> float:
        """Returns the time for which the API server holds the step up while it sends the tokens."""
        if streams <= MOST_MERGED_STREAMS:
            return 0
        return self._pace * streams * self._overheads.chunk_us / 1e6

    def __call__(
        self,
        streams: int,
        context: float,
        prompt_tokens: int = 0,
        attending: float = 0,
        backlog: bool = False,
    ) -> float:
        """Returns the time of one of many such steps. The card, the host and the API server overlap."""
        on_card = self.on_card(streams, context, prompt_tokens, attending, backlog)
        return max(on_card, self.on_host(streams, prompt_tokens), self.on_server(streams))


@dataclass(frozen=True, slots=True)
class _AttentionTime:
    """What all layers of one kind of attention take."""

    least_token_s: float  # to read one token from the cache at the card's whole bandwidth
    cached_token_s: float  # to read it as the kernel does
    pair_s: float  # to attend from one token of a prompt to another
    window: int | None


@dataclass(frozen=True, slots=True)
class _ExchangeTime:
    """What the exchanges between the cards add to a batch."""

    latency_s: float = 0
    token_s: float = 0
    stream_s: float = 0

    def __call__(self, tokens: float, streams: int) -> float:
        return self.latency_s + tokens * self.token_s + streams * self.stream_s


def _exchange_time(arch: Architecture, layout: Layout, gpu: Gpu, luck: int) -> _ExchangeTime:
    if layout.cards_per_model == 1:
        return _ExchangeTime()
    if gpu.interconnect is None:
        raise CannotSize(f"the link between cards such as {gpu.name} is not known: give --link-gbps")
    link = gpu.interconnect.link(max(2, layout.tensor), luck)

    def seconds(tokens: int, streams: int) -> float:
        return link.time_ms(layout.collectives(arch, tokens, streams)) / 1e3

    latency_s = seconds(0, 0)
    return _ExchangeTime(latency_s, seconds(1, 0) - latency_s, seconds(0, 1) - latency_s)


def _ends_a_block(arch: Architecture, matmul: Matmul) -> bool:
    """Says whether this is the last matrix of an attention block, a recurrent block or an MLP."""
    return matmul.role in ("o", "down") or (matmul.role == "linear" and matmul.outputs == arch.hidden)


def _layers_with_shared_experts(arch: Architecture) -> int:
    """Counts the layers in which every token passes an MLP beside the experts that it chooses."""
    mlp_ends = [matmul for matmul in arch.matmuls if matmul.role == "down"]
    routed = {layer for matmul in mlp_ends if matmul.routed for layer in matmul.layers}
    shared = {layer for matmul in mlp_ends if not matmul.routed for layer in matmul.layers}
    return len(routed & shared)


def _blocks(arch: Architecture, matmuls: Sequence[Matmul]) -> int:
    return sum(len(matmul.layers) for matmul in matmuls if _ends_a_block(arch, matmul))
