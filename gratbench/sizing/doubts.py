"""Why a prediction may be off, and by how much. These set the width of its ranges.

An error is the share of its value by which a prediction may be off. docs/advise-accuracy.md has the
measurements that each error has to cover.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from gratbench.sizing.step import MOST_MERGED_STREAMS, Errors, Gpu

# What a set-up may run besides the kernels of kernels.py.
LATENT_ATTENTION = "latent attention"
RECURRENT_LAYERS = "recurrent layers"
TENSOR_PARALLELISM = "tensor parallelism"
PIPELINE_PARALLELISM = "pipeline parallelism"

# The constants were set on dense models in 16 and 8 bits, on these cards.
_MEASURED_CARDS = ("H100", "H200")
MEASURED_KERNELS = ("16-bit", "FP8")
_FITTED_KERNELS = ("Machete", "16-bit expert")  # on those cards, each was measured on a few models
_MEASURED_ERRORS = Errors(tpot=0.15, ttft=0.25)
_ONE_UNKNOWN_ERRORS = Errors(tpot=0.25, ttft=0.25)  # the card, the kernel or the host is new
_TWO_UNKNOWNS_ERRORS = Errors(tpot=0.35, ttft=0.45)  # a new kernel on a new card, or several cards
_NO_EVIDENCE_ERRORS = Errors(tpot=0.5, ttft=0.6)
# A card's overheads may have been fitted to measured points (see `Tried`). The errors of that fit are
# trusted for prompts and batches up to this many times the largest that were measured.
_REACH_OF_A_FIT = 2
# Unless the overheads were fitted to the user's host, its CPU may take this many times as long.
SLOW_HOST_FACTOR = 1.5
SLOW_HOST = "a slower CPU than ours would slow this load, and --from learns the speed of yours"
_LONG_PROMPT = 8192  # beyond this many tokens, attention takes a large part of the time


class Doubt(NamedTuple):
    errors: Errors
    why: str


def doubts_about(gpu: Gpu, kernels: Collection[str], prompt: int, streams: float) -> list[Doubt]:
    """Returns what has not been measured of a set-up that runs these kernels under this load."""
    if _is_covered_by_fit(gpu, kernels, prompt, streams):
        return []
    is_measured_card = any(name in gpu.name for name in _MEASURED_CARDS)
    doubts = []
    if gpu.flops_spread > 1:
        doubts.append(Doubt(_TWO_UNKNOWNS_ERRORS, "the card's FLOP/s and kernels are not known"))
    elif gpu.tried:
        doubts.append(Doubt(gpu.tried.errors, "the points of --from had other kernels, or a smaller load"))
    if not is_measured_card:
        doubts.append(Doubt(_ONE_UNKNOWN_ERRORS, "the constants come from an H100, and not from this card"))
    for kernel in sorted(kernels):
        if kernel not in MEASURED_KERNELS:
            doubts.append(_doubt_about_kernel(kernel, is_measured_card, prompt))
    if streams > MOST_MERGED_STREAMS:
        why = f"above {MOST_MERGED_STREAMS} streams, the speed of the host's CPU matters"
        doubts.append(Doubt(_ONE_UNKNOWN_ERRORS, why))
    return list(dict.fromkeys(doubts))


def errors_of(gpu: Gpu, doubts: Sequence[Doubt]) -> Errors:
    """Returns the largest of the doubts' errors, or those of the measured points if there is no doubt."""
    if gpu.tried and not doubts:
        return gpu.tried.errors
    errors = [_MEASURED_ERRORS, *(doubt.errors for doubt in doubts)]
    return Errors(tpot=max(error.tpot for error in errors), ttft=max(error.ttft for error in errors))


def _doubt_about_kernel(kernel: str, is_measured_card: bool, prompt: int) -> Doubt:
    if kernel in (LATENT_ATTENTION, RECURRENT_LAYERS):
        return Doubt(_NO_EVIDENCE_ERRORS, f"no measurement has checked the time of {kernel}")
    if kernel in (TENSOR_PARALLELISM, PIPELINE_PARALLELISM):
        return Doubt(_TWO_UNKNOWNS_ERRORS, f"{kernel} is checked only against published runs")
    if kernel == "Triton attention":
        errors = _NO_EVIDENCE_ERRORS if prompt > _LONG_PROMPT else _TWO_UNKNOWNS_ERRORS
        return Doubt(errors, "vLLM may pick Triton or a faster kernel for gpt-oss's attention")
    if is_measured_card and kernel in _FITTED_KERNELS:
        why = f"the kernels for {_purpose(kernel)} were measured on a few models only"
        return Doubt(_ONE_UNKNOWN_ERRORS, why)
    errors = _ONE_UNKNOWN_ERRORS if is_measured_card else _TWO_UNKNOWNS_ERRORS
    return Doubt(
        errors, f"we have not measured the kernels for {_purpose(kernel)}, and go by published figures"
    )


def _purpose(kernel: str) -> str:
    if kernel == "Marlin expert":
        return "experts that must be unpacked"
    if kernel.endswith("expert"):
        return f"{kernel}s"
    return "weights that must be unpacked" if kernel in ("Marlin", "Machete") else kernel


def _is_covered_by_fit(gpu: Gpu, kernels: Collection[str], prompt: int, streams: float) -> bool:
    tried = gpu.tried
    return (
        tried is not None
        and tried.kernels.issuperset(kernels)
        and prompt <= _REACH_OF_A_FIT * tried.prompt
        and streams <= _REACH_OF_A_FIT * tried.streams
    )
