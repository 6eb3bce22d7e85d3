"""The kernels that vLLM runs for each format of weights on each generation of cards, and their speeds.

A kernel is described against cuBLAS at 16 bits, to which the constants in step.py were fitted. A narrow
weight has fewer than 16 bits. Either the tensor cores multiply it as it is, which needs activations that are
just as narrow, or the kernel first unpacks it to 16 bits. docs/advise-model.md says what each figure here
rests on.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from gratbench.sizing.architecture import Architecture, Matmul
from gratbench.sizing.checkpoint import declared_quantization
from gratbench.sizing.formats import matrix_bytes

# Compute capabilities
A100 = 8.0
ADA = 8.9
HOPPER = 9.0
B200 = 10.0
# Reading and arithmetic overlap imperfectly, so together they take longer than the slower one, but less
# than their sum. The model is total**KNEE = reading**KNEE + arithmetic**KNEE, which holds with 3 for
# Qwen3-8B's matmuls.
KNEE = 3
# A trained router favours some experts. So n tokens read only as many experts as n**ROUTING_SPREAD tokens
# would that chose them evenly.
ROUTING_SPREAD = 0.9
# A matrix's bits per weight, with its scales, tell its format. These lie between the formats.
_BETWEEN_4_AND_8_BITS = 6
_BETWEEN_8_AND_16_BITS = 12


@dataclass(frozen=True)
class Kernel:
    cores: str = "bf16"  # the precision of the tensor cores that it uses
    read_share: float = 1  # of the bandwidth at which cuBLAS reads its weights
    compute_share: float = 1  # of what a model's plain matmuls reach on those tensor cores
    # A smaller batch takes as long as this many tokens, since every weight is still unpacked, and is
    # multiplied by a whole tile of tokens.
    least_tokens: float = 0
    start_us: float = 0  # what it adds to each attention block or MLP, whatever the batch

    @property
    def quantizes_activations(self) -> bool:
        return self.cores != "bf16"


# The keys are shown to the user.
_USUAL_KERNELS = {
    "16-bit": Kernel(),
    "FP8": Kernel("fp8"),
    "block-scaled FP8": Kernel("fp8", compute_share=0.9),
    "NVFP4": Kernel("nvfp4", start_us=22),
    "Marlin": Kernel(read_share=0.95, compute_share=0.95, least_tokens=16),
    "16-bit expert": Kernel(read_share=0.95, compute_share=0.6, least_tokens=8, start_us=4),
    "FP8 expert": Kernel("fp8", read_share=0.9, compute_share=0.4, least_tokens=8, start_us=4),
    "NVFP4 expert": Kernel("nvfp4", read_share=0.95, compute_share=0.65, least_tokens=8, start_us=15),
    "Marlin expert": Kernel(read_share=0.95, compute_share=0.65, least_tokens=8, start_us=12),
    # Its shares are of FlashAttention's speeds.
    "Triton attention": Kernel(read_share=0.45, compute_share=0.45),
}
# What differs on a generation. Marlin cannot issue the instructions of the larger tensor cores of Hopper and
# the B200, so it reaches less of their speed.
_CHANGES: dict[float, dict[str, dict[str, float]]] = {
    A100: {
        "Marlin": {"compute_share": 0.6},
        "16-bit expert": {"read_share": 0.8, "compute_share": 0.35},
        "Marlin expert": {"compute_share": 0.45},
    },
    ADA: {
        "block-scaled FP8": {"compute_share": 0.75},
        "16-bit expert": {"read_share": 0.85, "compute_share": 0.75},
        "FP8 expert": {"read_share": 0.85, "compute_share": 0.8},
        "Marlin expert": {"read_share": 0.85, "compute_share": 0.9},
    },
    HOPPER: {
        "Marlin": {"compute_share": 0.5},
        "16-bit expert": {"read_share": 0.87},
        "Marlin expert": {"read_share": 0.9, "compute_share": 0.27, "least_tokens": 16, "start_us": 25},
    },
    B200: {
        "NVFP4": {"start_us": 0},
        "Marlin": {"compute_share": 0.2},
        "Marlin expert": {"read_share": 0.45, "compute_share": 0.13, "least_tokens": 4},
    },
}
_HOPPER_KERNELS = {
    "Machete": Kernel(read_share=0.85, compute_share=0.95, least_tokens=78),
    "MXFP4 expert": Kernel(read_share=0.6, compute_share=0.6, start_us=25),
}


def kernels_of(capability: float | None) -> dict[str, Kernel]:
    """Returns the kernels of a generation by their names. An unknown generation gets the usual ones."""
    kernels = dict(_USUAL_KERNELS)
    if capability == HOPPER:
        kernels |= _HOPPER_KERNELS
    changes: Mapping[str, Any] = _CHANGES.get(capability or 0, {})
    for name, fields in changes.items():
        kernels[name] = replace(kernels[name], **fields)
    return kernels


@dataclass(frozen=True)
class Weights:
    """A model's weights in one format."""

    arch: Architecture
    precision: str
    block_scaled: bool = False  # FP8 with a scale for each block of a matrix, instead of for each row

    def kernel_name(self, matmul: Matmul, capability: float | None, cores: Collection[str]) -> str:
        """Names the kernel that vLLM picks for a matrix, on a card with tensor cores for these precisions."""
        bits = 8 * matrix_bytes(self.arch, matmul, self.precision) / (matmul.weights + matmul.biases)
        if bits > _BETWEEN_8_AND_16_BITS:
            return "16-bit expert" if matmul.routed else "16-bit"
        # A checkpoint of 4 bits may keep some matrices in FP8.
        has_8_bits = bits > _BETWEEN_4_AND_8_BITS
        if self._has_narrow_activations and has_8_bits and "fp8" in cores:
            if matmul.routed:
                return "FP8 expert"
            return "block-scaled FP8" if self.block_scaled else "FP8"
        if self._has_narrow_activations and self.precision == "nvfp4" and "nvfp4" in cores:
            return "NVFP4 expert" if matmul.routed else "NVFP4"
        on_hopper = capability == HOPPER
        if matmul.routed:
            return "MXFP4 expert" if on_hopper and self.precision == "mxfp4" else "Marlin expert"
        has_integer_weights = self.precision not in ("fp8", "nvfp4", "mxfp4")
        return "Machete" if on_hopper and has_integer_weights else "Marlin"

    @property
    def _has_narrow_activations(self) -> bool:
        if self.precision == self.arch.stored and self.arch.weight_only:
            return False
        # INT8 tensor cores are taken to be as fast as FP8 ones.
        return self.precision in ("fp8", "nvfp4", "w8a8")


def attends_on_triton(arch: Architecture, capability: float | None) -> bool:
    """FlashAttention has gpt-oss's attention sinks only for Hopper and the B200."""
    return arch.model_type == "gpt_oss" and capability not in (HOPPER, B200)


def is_block_scaled(checkpoint: str, config: Mapping[str, Any]) -> bool:
    """Says whether an FP8 checkpoint has a scale for each block. `config` may be that of its base model."""
    declared = declared_quantization(config)
    if not declared:  # Qwen's own checkpoints all have such scales
        return checkpoint.startswith("Qwen/") and checkpoint.endswith("-FP8")
    groups = (declared.get("config_groups") or {}).values()
    has_block_group = any((group.get("weights") or {}).get("strategy") == "block" for group in groups)
    has_block_size = bool(declared.get("weight_block_size"))
    return has_block_size or has_block_group or declared.get("quant_algo") == "FP8_PB_WO"


@dataclass(frozen=True, slots=True)
class MatmulTime:
    """The time that one kernel takes for some matrices, in seconds."""

    reading_s: float  # to read them all
    token_s: float  # to multiply one token by them all
    least_tokens: float
    chosen_share: float = 1  # of the matrices, which one token passes through
    spread: float = ROUTING_SPREAD

    def read_share(self, tokens: float) -> float:
        """Returns the share of the matrices that a batch reads: all but those that every token misses."""
        if self.chosen_share == 1:
            return 1
        missed: float = (1 - self.chosen_share) ** (tokens**self.spread)
        return 1 - missed

    def __call__(self, tokens: float) -> float:
        read_share = self.read_share(tokens)
        reading = read_share * self.reading_s
        arithmetic = max(tokens * self.chosen_share, read_share * self.least_tokens) * self.token_s
        seconds: float = (reading**KNEE + arithmetic**KNEE) ** (1 / KNEE)
        return seconds
