"""The time of one step of vLLM: a roofline, and what the engine adds. docs/advise.md has the formula."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

from gratbench.hardware.catalogue import Card
from gratbench.metrics import GIB
from gratbench.sizing.architecture import Architecture
from gratbench.sizing.formats import kv_bits
from gratbench.sizing.roofline import body_flops, causal_pairs, decode_bytes, head_flops, pair_flops

READ_SHARE = 0.95  # of the catalogue's bandwidth, as a plain read reaches it on an H100 and an H200
_MATMUL_SHARE = 0.9  # of the catalogue's FLOP/s, assumed for a card that we have not measured
# Reading and arithmetic overlap imperfectly. In Qwen3-8B's matmuls, their times add up as cubes.
KNEE = 3
_ARITHMETIC = {"w8a8": "fp8"}  # INT8 tensor cores are taken to be as fast as FP8 ones
# The kernels of a layer: in all, more to quantize its activations, more to route to experts, and around
# its attention, which only a step without prompts has inside a CUDA graph.
_KERNELS, _QUANTIZING, _ROUTING, _ATTENDING = 14, 4, 6, 5
_MOST_GRAPH_TOKENS = 512  # a larger step has no CUDA graph
MOST_MERGED_STREAMS = 128  # up to here, an API server that falls behind catches up by merging tokens


@dataclass(frozen=True)
class Overheads:
    """`cache_share` is assumed. benchmarks/constants.py fits the rest to Qwen3-0.6B and 8B on an H100."""

    # The card
    kernel_us: float = 3.7  # a kernel starting and draining, whatever it computes
    stream_us: float = 9.8  # a stream's work besides its cache: attention's set-up, and sampling
    matmul_share: float = 0.95  # of the FLOP/s of one large square matmul, for the model's own shapes
    attention_share: float = 0.54  # of the same, for attention over a prompt
    cache_share: float = 0.95  # of the bandwidth, for reading a paged cache
    # The engine's process on the host
    planning_ms: float = 1.85  # scheduling a step and preparing its inputs
    launch_us: float = 55  # launching a kernel outside a CUDA graph
    # The API server, which is one thread
    request_ms: float = 0.9  # parsing and templating a request
    tokenize_us: float = 2.9  # for each token of its prompt
    reply_ms: float = 4.7  # a request's way to the engine and its first token's way back, when all is idle
    reply_stream_us: float = 1400  # what each stream in flight adds to that, while it is sending tokens
    chunk_us: float = 79  # sending one token


@dataclass(frozen=True)
class Tried:
    """What the points that the overheads were fitted to cover, and how well they are met."""

    kernels: frozenset[str]  # as Setup names them
    prompt: int  # the longest
    streams: float  # the most
    errors: tuple[float, float]  # the shares by which TPOT and TTFT may be off


@dataclass(frozen=True)
class Gpu:
    """A card at the speeds that it really reaches, with the engine on it."""

    name: str
    memory_bytes: int
    gbps: float
    tflops: Mapping[str, float]
    overheads: Overheads = Overheads()
    tried: Tried | None = None
    basis: str = "the catalogue's figures for the card"


def catalogued_gpu(card: Card) -> Gpu:
    tflops = {name: card.matmul_share.get(name, _MATMUL_SHARE) * peak for name, peak in card.tflops.items()}
    return Gpu(card.name, round(card.memory_gib * GIB), READ_SHARE * card.gbps, tflops)


class StepTime:
    """In seconds. Everything that does not depend on the batch is worked out once."""

    def __init__(
        self, arch: Architecture, gpu: Gpu, precision: str, kv_precision: str, pace: float = 1
    ) -> None:
        """`pace` multiplies the time of every step."""
        overheads, bandwidth, wide = gpu.overheads, gpu.gbps * 1e9, gpu.tflops["bf16"] * 1e12
        self._pace, self._overheads = pace, overheads
        # Formats without tensor cores of their own are widened, and multiplied at 16 bits.
        arithmetic = _ARITHMETIC.get(precision, precision)
        weight_only = precision == arch.stored and arch.weight_only
        narrow = arithmetic in ("fp8", "nvfp4") and arithmetic in gpu.tflops and not weight_only
        self._reading = cache(lambda tokens: decode_bytes(arch, precision, tokens) / bandwidth)
        self._mixture = bool(arch.experts)
        self._body = body_flops(arch) / (
            (gpu.tflops[arithmetic] * 1e12 if narrow else wide) * overheads.matmul_share
        )
        self._head = head_flops(arch) / (wide * overheads.matmul_share)
        # Norms and activations write what each matmul reads, and read what it writes. Quantizing an input
        # reads it once more, and writes half as much.
        body = [matmul for matmul in arch.matmuls if matmul.role != "head"]
        self._token = sum(m.active * ((2 + 3 * narrow) * m.inputs + 2 * m.outputs) for m in body) / bandwidth
        self._stream = overheads.stream_us / 1e6 + 2 * arch.state_bytes / bandwidth
        kernels = arch.layers * (_KERNELS + _QUANTIZING * narrow + _ROUTING * self._mixture)
        self._fixed = kernels * overheads.kernel_us / 1e6
        self._launch_all = kernels * overheads.launch_us / 1e6
        self._launch_attention = arch.layers * _ATTENDING * overheads.launch_us / 1e6
        value_s = kv_bits(kv_precision) / 8 / (bandwidth * overheads.cache_share)
        self._caches = [(kind.layers * kind.cached * value_s, kind.window) for kind in arch.attention]
        pair_rate = wide * overheads.attention_share
        self._pairs = [(kind.layers * pair_flops(kind) / pair_rate, kind.window) for kind in arch.attention]

    def least(self, streams: int, context: float) -> float:
        """What only reading the weights and the caches takes: no range reaches below it."""
        cached = sum(token_s * min(context, window or context) for token_s, window in self._caches)
        return self._reading(1) + streams * cached * self._overheads.cache_share

    def attending(self, done: int, chunk: int) -> float:
        """Of `chunk` tokens of a prompt that follow `done` others."""
        seconds = 0.0
        for pair_s, window in self._pairs:
            seconds += pair_s * (causal_pairs(done + chunk, window) - causal_pairs(done, window))
        return seconds

    def on_card(self, streams: int, context: float, prompt_tokens: int = 0, attending: float = 0) -> float:
        """`streams` decode a token each at a mean `context`, beside chunks of prompts."""
        tokens = streams + prompt_tokens
        reading = self._reading(min(tokens, 512) if self._mixture else 1)  # by then every expert is read
        arithmetic = tokens * self._body + streams * self._head
        seconds: float = (reading**KNEE + arithmetic**KNEE) ** (1 / KNEE)
        seconds += self._fixed + tokens * self._token + streams * self._stream + attending
        for token_s, window in self._caches:
            seconds += streams * token_s * (window if window and context > window else context)
        return self._pace * seconds

    def on_host(self, streams: int, prompt_tokens: int = 0) -> float:
        seconds = self._overheads.planning_ms / 1e3
        if streams + prompt_tokens > _MOST_GRAPH_TOKENS:
            return self._pace * (seconds + self._launch_all)
        return self._pace * (seconds + self._launch_attention if prompt_tokens else seconds)

    def on_server(self, streams: int) -> float:
        return self._pace * streams * self._overheads.chunk_us / 1e6 if streams > MOST_MERGED_STREAMS else 0

    def __call__(self, streams: int, context: float, prompt_tokens: int = 0, attending: float = 0) -> float:
        """In a run of such steps, on which the card, the host and the API server work at the same time."""
        on_card = self.on_card(streams, context, prompt_tokens, attending)
        return max(on_card, self.on_host(streams, prompt_tokens), self.on_server(streams))
