"""The sentences in which `advise` explains its pick, or why it has none.

The advice shows two command lines: the first starts the server, and the second measures it with gratbench.
The messages call the latter "the second line". A wider precision is one with more bits.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from gratbench.advice.candidate import Proposal, tried_four_bits
from gratbench.advice.cards import layout_name
from gratbench.advice.deployment import Deployment, Load

_MOST_NAMED = 3  # of the candidates that are tied, in one sentence
_HIGHEST_SURE_ATTAINMENT = 0.99  # a higher one is decided by a handful of simulated requests


def why_picked(
    candidates: Sequence[Proposal], pick: int, tied: Sequence[int], limits: Mapping[str, float]
) -> str:
    picked = candidates[pick]
    models = {candidate.model for candidate in candidates}
    what = "the largest model, at its widest precision," if len(models) > 1 else "the widest precision"
    reason = f"{picked.label} is {what} that {_aim(limits)}."
    # A variant's layouts are sorted by their likely speed.
    first_layout = _first_of(candidates, picked.variant)
    if candidates[first_layout] is not picked:
        other = candidates[first_layout]
        reason += f" As {layout_name(other.layout)} it may be faster, but {other.why_not}."
    if first_layout > 0:
        next_up = candidates[_first_of(candidates, candidates[first_layout - 1].variant)]
        reason += f" The next one up is {next_up.label}, but {next_up.why_not}."
    if tied:
        reason += f" {_named(candidates, tied)} would do too, and the ranges cannot tell which is faster."
    return reason


def _first_of(candidates: Sequence[Proposal], variant: tuple[str, str, str]) -> int:
    return next(index for index, candidate in enumerate(candidates) if candidate.variant == variant)


def why_nearest_falls_short(
    candidates: Sequence[Proposal], nearest: int, tied: Sequence[int], limits: Mapping[str, float]
) -> str:
    near = candidates[nearest]
    if near.speed_unknown:
        return f"{near.label} has room for this load, but {near.why_not}."
    certainty = " for certain" if near.verdict == "maybe" else ""
    reason = f"Nothing {_aim(limits)}{certainty}. {near.label} comes nearest, but {near.why_not}."
    if tied:
        reason += f" The ranges cannot tell it from {_named(candidates, tied)}, which may come as near."
    return reason


def _named(candidates: Sequence[Proposal], indices: Sequence[int]) -> str:
    if len(indices) > _MOST_NAMED:
        return f"{len(indices)} other candidates"
    return " or ".join(candidates[index].label for index in indices)


def roomiest(candidates: Sequence[Proposal], load: Load) -> int:
    """Returns the index of the candidate that holds most of the load."""

    def room(index: int) -> tuple[int, bool, int, int, int]:
        candidate = candidates[index]
        is_long_enough = load.tokens <= candidate.max_positions
        spread_over = candidate.layout.cards_per_model
        # Among equals, the last has the narrowest cache.
        return candidate.requests_held, is_long_enough, -candidate.weights_bytes, spread_over, index

    return max(range(len(candidates)), key=room)


def why_nothing_fits(candidates: Sequence[Proposal], load: Load) -> str:
    best = candidates[roomiest(candidates, load)]
    same_model = [candidate for candidate in candidates if candidate.model == best.model]
    may_fit = best.has_room and not best.requests_held
    does_not_fit = "This load may not fit" if may_fit else "This load does not fit"
    if load.tokens <= best.max_positions and not tried_four_bits(same_model):
        return (
            f"{does_not_fit} with {best.label}: {best.why_not}. "
            "No 4-bit format was tried: --precision awq predicts one."
        )
    return f"{does_not_fit}, not even with {best.label}: {best.why_not}."


def cautions(pick: Deployment, load: Load, most_users: int | None) -> list[str]:
    """Returns what the user should know before serving the pick."""
    notes = []
    flags_for_most = pick.flags(replace(load, concurrency=most_users))
    if flags_for_most and flags_for_most != pick.flags(load):
        notes.append(f"For {most_users:,} users, serve it with {' '.join(flags_for_most)}.")
    if pick.needs_a_server_for_each_replica:
        notes.append(
            f"Start the first line {pick.layout.replicas} times, each with its own CUDA_VISIBLE_DEVICES and "
            "--port, behind a load balancer. --data-parallel-size would split the experts instead."
        )
    if load.shared_prefix_len and pick.model.arch.state_bytes:
        notes.append(
            "The prediction assumes that vLLM's prefix cache works for this model's recurrent layers."
        )
    if (load.attainment or 0) > _HIGHEST_SURE_ATTAINMENT:
        notes.append("So high an attainment rests on the few slowest simulated requests: measure it.")
    if pick.precision not in ("bf16", "fp16") or pick.cache == "fp8":
        notes.append(
            "A narrower precision changes the answers, so check their quality: run the second line with "
            "'stages=[quality]', your own quality.corpus, and an engine.max_model_len that holds its rows."
        )
    if pick.cache != pick.kv_precision:
        notes.append("This checkpoint asks for an FP8 cache, which vLLM takes, and so does the prediction.")
    if not pick.checkpoint:
        notes.append(f"Put a checkpoint of this model in {pick.precision} in place of {pick.placeholder}.")
    if "RTX 50" in pick.gpu.name:
        notes.append(
            "On this card vLLM 0.35 needs driver 595 or newer. With an older one, avoid awq, and add "
            "--attention-backend TRITON_ATTN and whatever else the second line shows with --plan."
        )
    return notes


def _aim(limits: Mapping[str, float]) -> str:
    return "meets the limits" if limits else "carries this load"
