"""The whole of tuning: measure the user's settings, search, check the leader's answers, and prove it.

Given the same readings and the same times, it orders the same trials. `resume` relies on that.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

from gratbench.tuning.bench import DRAWS_TO_HOLD, Bench, Order, Reading
from gratbench.tuning.drift import missing_repeats
from gratbench.tuning.proof import Proof, prove
from gratbench.tuning.search import CLEAR_LOSS, Search, Trial, exact_figures
from gratbench.tuning.space import OWN, Candidate, Space
from gratbench.tuning.timing import Timing
from gratbench.verdicts.regression import FEWEST_PAIRS

USUAL_MINUTES = 30.0
_USUAL_TRIALS = 20
_USUAL_PAIRS = 6
_MOST_TIMES_USUAL = 5  # a longer budget allows more starts, up to this many times the usual numbers
_PROOF_SHARE = 0.5  # of the budget, unless the fewest pairs take longer
_TIME_MARGIN = 1.05  # a start may take a little longer than the earlier ones did
# A start is often quicker than the search's first one with those settings, which compiled their kernels. So a
# proof is begun even if only this share of its expected time is left.
_LEAST_SHARE_OF_PROOF_TIME = 0.8
# Such a proof goes before one that surely fits only if its candidate gains this many times as much.
_LEAD_WORTH_A_RISK = 2
_SLOW_TRIAL = 2  # times the usual time of a trial
_FIDELITY_STARTS = 2  # one for the user's settings, and one for the leader
# A smaller lead is not worth a proof, as the drift between starts would hide it.
_LEAST_LEAD = 0.02

# Why there was no proof.
Stop = Literal["own_failed", "at_ceiling", "none_holds", "no_lead", "out_of_time"]


@dataclass(frozen=True)
class Budget:
    seconds: float
    most_trials: int  # in the search
    most_pairs: int  # in the proof

    @classmethod
    def of(cls, minutes: float) -> Self:
        factor = times_usual(minutes)
        return cls(60 * minutes, int(_USUAL_TRIALS * factor), int(_USUAL_PAIRS * factor))


def times_usual(minutes: float) -> float:
    """Returns the factor by which a long budget raises the usual sizes."""
    return min(max(1, minutes / USUAL_MINUTES), _MOST_TIMES_USUAL)


@dataclass(frozen=True)
class Outcome:
    search: Search
    result: Proof | Stop
    trial_s: float  # the usual time of a trial, with its start
    repeats: Sequence[Reading] = ()  # of the user's settings, beside their trial in the search

    @property
    def trials(self) -> list[Trial]:
        """Returns the starts of the search, the repeats and the proof's pairs."""
        trials = [*self.search.trials, *(Trial(OWN, reading) for reading in self.repeats)]
        if isinstance(self.result, Proof):
            for pair in self.result.pairs:
                trials += [Trial(OWN, pair.own), Trial(self.result.candidate, pair.candidate)]
        return trials

    @property
    def winner(self) -> Candidate:
        """Returns the settings to use."""
        if isinstance(self.result, Proof) and self.result.is_won:
            return self.result.candidate
        return OWN


def tune(space: Space, bench: Bench, budget: Budget, seed: int) -> Outcome:
    return _Tuning(space, bench, budget, seed).run()


class _Tuning:
    def __init__(self, space: Space, bench: Bench, budget: Budget, seed: int) -> None:
        self._space = space
        self._bench = bench
        self._budget = budget
        self._seed = seed
        self._search = Search(space, bench.rules_out)
        self._draw = 0  # of the arrivals, which all trials of the search share
        self._vetted: set[Candidate] = {OWN}  # the sets of risky changes that passed the fidelity gate

    def run(self) -> Outcome:
        *held_before, own = self._measure_own_settings()
        self._search.add(Trial(OWN, own))
        if own.figure is None:
            return self._outcome("own_failed")
        if own.at_ceiling:
            return self._outcome("at_ceiling", held_before)
        while True:
            self._explore()
            leader = self._leader_to_prove()
            if stop := self._why_no_proof(leader):
                return self._outcome(stop, self._repeat_own_settings())
            if not self._passes_gate(leader):
                continue
            self._measure_without_loss(leader)
            proof = self._prove(leader)
            if proof.ending != "broke":
                return self._outcome(proof)
            self._search.reject(leader)

    def _outcome(self, result: Proof | Stop, repeats: Sequence[Reading] = ()) -> Outcome:
        return Outcome(self._search, result, self._timing.trial_s, repeats)

    # The search

    def _measure_own_settings(self) -> list[Reading]:
        """Starts the user's settings. If they hold the rate, it tries them with other arrivals."""
        readings = []
        while True:
            own = self._bench.measure(Order(OWN, "search", self._bench.seconds_left, draw=self._draw))
            readings.append(own)
            may_be_luck = own.at_ceiling and own.rests_on_arrivals and len(readings) < DRAWS_TO_HOLD
            if not may_be_luck or self._bench.seconds_left < _SLOW_TRIAL * own.seconds:
                return readings
            self._draw += 1

    def _explore(self) -> None:
        while (trials_left := self._trials_left) > 0:
            candidate = self._search.proposal(trials_left)
            if candidate is None:
                return
            self._try(candidate)
            # A precision that fails the gate is found out now, before more starts are spent on top of it.
            leader = self._search.leader()
            if self._space.part_with(leader, "answers") and self._why_no_proof(leader) is None:
                self._passes_gate(self._space.part_with(leader, "answers"))

    def _try(self, candidate: Candidate) -> None:
        leader = self._search.leader()
        leading = self._search.figure_of(leader) or None
        hopeless_below = (1 - CLEAR_LOSS) * leading if leading else None
        # A slow loser must not use up the time of the proof.
        left_s = self._bench.seconds_left
        most_seconds = left_s - _TIME_MARGIN * self._seconds_to_prove(leader)
        if self._timing.is_first_guess:  # which may be far too high
            most_seconds = max(most_seconds, min(left_s, _SLOW_TRIAL * self._timing.trial_s))
        order = Order(candidate, "search", most_seconds, leading, hopeless_below, draw=self._draw)
        self._search.add(Trial(candidate, self._bench.measure(order)))

    def _passes_gate(self, candidate: Candidate) -> bool:
        """Checks the answers of the candidate's risky changes, once for each set of them."""
        risky = self._space.risky_part(candidate)
        if risky in self._vetted:
            return True
        # The candidate's other changes are kept where the risky ones cannot run alone.
        checked = candidate if candidate == self._search.leader() else risky
        if self._bench.keeps_answers(checked):
            self._vetted.add(risky)
            return True
        if self._bench.seconds_left > 0:  # a check that the budget cut short says nothing of the candidate
            self._search.blame(risky)
        return False

    def _measure_without_loss(self, leader: Candidate) -> None:
        """Tries the leader without the changes that cost fidelity, which shows what that loss buys."""
        lossless = leader - self._space.part_with(leader, "answers")
        is_known = self._search.figure_of(lossless) is not None
        has_start = len(self._search.trials) < self._budget.most_trials
        spare_s = self._bench.seconds_left - _TIME_MARGIN * self._seconds_to_prove(leader)
        if not is_known and has_start and spare_s > self._timing.trial_s and self._search.can_run(lossless):
            reading = self._bench.measure(Order(lossless, "search", spare_s, draw=self._draw))
            self._search.add(Trial(lossless, reading))

    def _repeat_own_settings(self) -> list[Reading]:
        """Measures the drift, without which the most that could have been missed is unknown.

        These starts take the place and the time of a proof. They have no say in which candidate leads.
        """
        search = self._search
        own_figure = search.figure_of(OWN)
        if not search.usable or not own_figure:
            return []  # there is no gain to put a bound on
        repeats = []
        missing = missing_repeats(exact_figures(search.trials))
        for still_missing in range(missing, 0, -1):
            if self._bench.seconds_left < still_missing * self._timing.seconds_of(OWN):
                break
            order = Order(OWN, "repeat", self._bench.seconds_left, own_figure, draw=self._draw)
            reading = self._bench.measure(order)
            repeats.append(reading)
            if not reading.figure:
                break
        return repeats

    # The proof

    def _leader_to_prove(self) -> Candidate:
        """Returns the leader, or the best candidate that can still be proved if the leader is too slow."""
        leader = self._search.leader()
        if self._has_time_to_prove(leader):
            return leader
        next_best = self._search.leader(among=self._has_time_to_prove)
        if self._why_no_proof(next_best):
            return leader
        lead = self._search.lead_over_own
        is_worth_the_risk = lead(leader) > _LEAD_WORTH_A_RISK * lead(next_best)
        return leader if is_worth_the_risk and self._why_no_proof(leader) is None else next_best

    def _has_time_to_prove(self, candidate: Candidate) -> bool:
        return self._bench.seconds_left >= self._seconds_to_prove(candidate)

    def _why_no_proof(self, leader: Candidate) -> Stop | None:
        search = self._search
        if search.missed_limits(leader) or not search.figure_of(leader):
            return "none_holds"
        holds_what_own_misses = search.missed_limits(OWN)
        if leader == OWN or (search.lead_over_own(leader) < _LEAST_LEAD and not holds_what_own_misses):
            return "no_lead"
        if self._bench.seconds_left < _LEAST_SHARE_OF_PROOF_TIME * self._seconds_to_prove(leader):
            return "out_of_time"
        return None

    def _prove(self, leader: Candidate) -> Proof:
        most_pairs = self._pairs_within(self._bench.seconds_left, leader)
        expected = {side: self._search.figure_of(side) or None for side in (OWN, leader)}
        return prove(self._bench, leader, expected, most_pairs, self._seed)

    # Time

    @property
    def _timing(self) -> Timing:
        return Timing(self._search.trials)

    def _seconds_to_prove(self, leader: Candidate, pairs: int = FEWEST_PAIRS) -> float:
        """Returns the time for the leader's fidelity gate, if it needs one, and for so many pairs."""
        is_vetted = self._space.risky_part(leader) in self._vetted
        gate_s = 0 if is_vetted else _FIDELITY_STARTS * self._timing.trial_s
        return gate_s + pairs * self._timing.pair_s(leader)

    @property
    def _trials_left(self) -> int:
        """Returns how many more trials the search may run, with time set aside for what follows it."""
        leader = self._search.leader()
        timing = self._timing
        by_count = self._budget.most_trials - len(self._search.trials)
        if self._space.part_with(leader, "answers"):
            by_count -= 1  # for `_measure_without_loss`
        pairs = self._pairs_within(_PROOF_SHARE * self._budget.seconds, leader)
        if leader == OWN:  # there is nothing to prove yet, so finding a candidate comes first
            pairs = FEWEST_PAIRS
        set_aside_s = _TIME_MARGIN * self._seconds_to_prove(leader, pairs)
        by_time = math.floor((self._bench.seconds_left - set_aside_s) / timing.trial_s)
        if timing.is_first_guess and self._bench.seconds_left > 0:
            by_time = max(1, by_time)  # later starts are often much quicker than the first
        return min(by_count, by_time)

    def _pairs_within(self, seconds: float, leader: Candidate) -> int:
        affordable = int(seconds / (_TIME_MARGIN * self._timing.pair_s(leader)))
        return max(FEWEST_PAIRS, min(affordable, self._budget.most_pairs))
