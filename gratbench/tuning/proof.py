"""Proves a candidate's gain in fresh pairs of starts against the user's own settings.

The best of many noisy trials is flattered by its luck, so no trial of the search counts here.
"""

import random
from dataclasses import dataclass
from typing import Literal

from gratbench.tuning.bench import DRAWS_TO_HOLD, Bench, Order, Reading
from gratbench.tuning.space import OWN, Candidate
from gratbench.verdicts.regression import FEWEST_PAIRS, Judgement, judge_pairs

# A proof ends early once the change is shown to be smaller than this, which is the drift between two starts.
_TOO_SMALL_TO_MATTER = 0.02

# "faster" and "holds_limits" are the two ways to win. "broke" means that the candidate failed in a fresh
# start, or missed the limits there, or had a figure of 0.
Ending = Literal["faster", "holds_limits", "not_shown", "broke", "own_failed", "out_of_time"]


@dataclass(frozen=True)
class Pair:
    own: Reading
    candidate: Reading

    @property
    def lead(self) -> float:
        """Returns by how much the candidate's figure is the higher one."""
        return (self.candidate.figure or 0) - (self.own.figure or 0)


@dataclass(frozen=True)
class Proof:
    candidate: Candidate
    pairs: list[Pair]
    ending: Ending
    judgement: Judgement | None = None  # of the maximised figure; None with too few pairs

    @property
    def is_won(self) -> bool:
        return self.ending in ("faster", "holds_limits")

    @property
    def is_promising(self) -> bool:
        """Says whether the candidate was ahead and never behind, and yet the test could not decide.

        A pair can be level, as both sides may meet the limits for every request of some arrivals.
        """
        is_undecided = self.judgement is not None and self.judgement.verdict == "inconclusive"
        if self.is_won or not is_undecided:
            return False
        return self.pairs_ahead > 0 and all(pair.lead >= 0 for pair in self.pairs)

    @property
    def pairs_ahead(self) -> int:
        return sum(pair.lead > 0 for pair in self.pairs)


def prove(
    bench: Bench, candidate: Candidate, expected: dict[Candidate, float | None], most_pairs: int, seed: int
) -> Proof:
    """Runs pairs until the answer is clear, or up to `most_pairs`. `expected` has the search's figures."""
    chance = random.Random(f"pairs {seed}")
    pairs: list[Pair] = []
    proof = Proof(candidate, [], "out_of_time")
    while len(pairs) < most_pairs and _has_time_for_a_pair(bench, pairs):
        readings = {}
        for side in chance.sample([OWN, candidate], 2):
            pair = len(pairs) + 1
            order = Order(side, "proof", bench.seconds_left, expected[side], pair=pair, draw=draw_of(pair))
            reading = readings[side] = bench.measure(order)
            if reading.figure is None and bench.seconds_left <= 0:
                return proof
            if side == OWN and reading.figure is None:
                return Proof(candidate, pairs, "own_failed")
            if side == candidate and (not reading.figure or reading.misses_limits):
                return Proof(candidate, pairs, "broke")
        pairs = [*pairs, Pair(readings[OWN], readings[candidate])]
        if len(pairs) >= FEWEST_PAIRS:
            proof = _judged(candidate, pairs, most_pairs)
            if _is_settled(proof):
                break
    return proof


def draw_of(pair: int) -> int:
    """Returns arrivals that neither the search nor another pair has had.

    Goodput depends much on how the arrivals happen to bunch up. With those of the search, the pairs would
    repeat the winner's luck, and agree far more closely than the gain is known.
    """
    return DRAWS_TO_HOLD + pair - 1


def _has_time_for_a_pair(bench: Bench, pairs: list[Pair]) -> bool:
    last_pair_s = pairs[-1].own.seconds + pairs[-1].candidate.seconds if pairs else 0
    return bench.seconds_left > last_pair_s


def _judged(candidate: Candidate, pairs: list[Pair], most_pairs: int) -> Proof:
    def paired_test(before: list[float], after: list[float]) -> Judgement:
        return judge_pairs(before, after, "higher", _TOO_SMALL_TO_MATTER, metrics=1, most_pairs=most_pairs)

    judgement = paired_test(_own_figures(pairs), [pair.candidate.figure or 0 for pair in pairs])
    if judgement.verdict == "improved":
        return Proof(candidate, pairs, "faster", judgement)
    if _own_always_missed(pairs):  # then holding the limits is a gain, at any speed
        of_attainment = paired_test(
            [pair.own.attainment or 0 for pair in pairs], [pair.candidate.attainment or 0 for pair in pairs]
        )
        if of_attainment.verdict == "improved":
            return Proof(candidate, pairs, "holds_limits", judgement)
    return Proof(candidate, pairs, "not_shown", judgement)


def _own_figures(pairs: list[Pair]) -> list[float]:
    """Returns the figures of the user's settings, with each 0 raised to the lowest of the others.

    A load near its capacity may settle in one start and not in the next. The test would take that 0 for
    noise, so the candidate would lose because the user's settings did worse.
    """
    lowest = min((pair.own.figure for pair in pairs if pair.own.figure), default=0)
    return [pair.own.figure or lowest for pair in pairs]


def _own_always_missed(pairs: list[Pair]) -> bool:
    return all(pair.own.misses_limits for pair in pairs)


def _is_settled(proof: Proof) -> bool:
    if proof.is_won:
        return True
    assert proof.judgement
    return proof.judgement.verdict != "inconclusive" and not _own_always_missed(proof.pairs)
