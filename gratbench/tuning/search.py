"""Chooses each next trial, and names the best candidate so far, which is the leader.

The search begins where the predictor points. It then tries each value once, on top of the leader and in order
of promise. The starts that are left go to the trials that are most likely to change who leads.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from statistics import NormalDist

import numpy as np

from gratbench.tuning.belief import Array, Belief, Observation
from gratbench.tuning.bench import Reading
from gratbench.tuning.space import OWN, Candidate, Change, Setting, Space

# A candidate is a clear loser if it is this far behind. That is thrice the usual noise of two starts.
CLEAR_LOSS = 0.1
# A change has to gain this much to be worth having. So a flag that adds nothing is left out.
_PRICE_OF_A_CHANGE = 0.0125
# The search ends once no trial is expected to improve the choice by this much.
_LEAST_USEFUL_TRIAL = 0.00005
# In a search of at least this many trials, the last few go to the decision, even if values are untried.
_LONG_SEARCH = 12
_TRIALS_TO_DECIDE = 3
# A figure of 0 scores at least this share of the worst other score. Its logarithm would swamp the rest.
_LEAST_SHARE_OF_WORST = 0.5
_MOST_SETTINGS_IN_DOUBT = 6  # all their combinations are weighed, which makes 64
_OUTCOMES = np.array([NormalDist().inv_cdf((step + 0.5) / 64) for step in range(64)])  # equally likely


@dataclass(frozen=True)
class Trial:
    candidate: Candidate
    reading: Reading


def exact_figures(trials: Sequence[Trial]) -> list[Observation]:
    """Returns every figure that is above 0, and is no mere bound."""
    return [
        Observation(trial.candidate, trial.reading.figure)
        for trial in trials
        if trial.reading.figure and not trial.reading.is_upper_bound
    ]


class Search:
    def __init__(self, space: Space, rules_out: Callable[[Candidate], bool]) -> None:
        self.space = space
        self.trials: list[Trial] = []
        self._rules_out = cache(rules_out)
        self._blamed: list[Candidate] = []  # a candidate that has all the changes of one of these is out
        self._rejected: set[Candidate] = set()
        self._belief: Belief | None = None

    # What has happened

    def add(self, trial: Trial) -> None:
        if trial.reading.score is None:
            self.blame(self._new_in(trial.candidate))
        self.trials.append(trial)
        self._belief = None

    def blame(self, changes: Candidate) -> None:
        """Gives up every candidate that has all of these changes."""
        if changes:
            self._blamed.append(changes)

    def reject(self, candidate: Candidate) -> None:
        """Gives up this one candidate."""
        self._rejected.add(candidate)

    def _new_in(self, failed: Candidate) -> Candidate:
        """Returns the changes to blame for a failure: those that never ran, or else all of them together."""
        ran = frozenset(change for trial in self._scored for change in trial.candidate)
        return failed - ran or failed

    @property
    def _scored(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.reading.score is not None]

    @property
    def belief(self) -> Belief:
        if self._belief is None:
            self._belief = Belief(self.space, self._observations())
        return self._belief

    def _observations(self) -> list[Observation]:
        """Returns the trials' scores. One that missed the limits counts as a clear loser, however fast."""
        readings = [trial.reading for trial in self._scored]
        holding = [reading.score or 0 for reading in readings if not reading.misses_limits]
        most_if_missed = (1 - 2 * CLEAR_LOSS) * max(holding, default=math.inf)
        with_figure = [reading.score or 0 for reading in readings if reading.figure]
        least = _LEAST_SHARE_OF_WORST * min(with_figure, default=0)
        observations = []
        for trial in self._scored:
            score = max(trial.reading.score or 0, least)
            if trial.reading.misses_limits:
                score = min(score, most_if_missed)
            observations.append(Observation(trial.candidate, score))
        return observations

    # Who leads

    def leader(self, among: Callable[[Candidate], bool] = lambda _: True) -> Candidate:
        """Returns the best candidate that ran. It holds the limits, if any does."""
        measured = [trial.candidate for trial in self._scored if not trial.reading.is_upper_bound]
        ran = [candidate for candidate in measured if among(candidate)]
        allowed = [candidate for candidate in dict.fromkeys(ran) if self.is_allowed(candidate)]
        holding = [candidate for candidate in allowed if not self.missed_limits(candidate)]
        return self._best_of(holding or allowed or [OWN])

    def missed_limits(self, candidate: Candidate) -> bool:
        return any(trial.reading.misses_limits for trial in self.trials if trial.candidate == candidate)

    def figure_of(self, candidate: Candidate) -> float | None:
        """Returns the mean figure of the candidate's trials."""
        figures = [trial.reading.figure for trial in self._scored if trial.candidate == candidate]
        return float(np.mean(np.array(figures))) if figures else None

    @property
    def usable(self) -> list[Candidate]:
        """Returns the candidates that gave a figure, and could replace the user's settings."""
        tried = {trial.candidate for trial in self.trials if trial.reading.figure} - {OWN}
        return [one for one in tried if self.is_allowed(one) and not self.missed_limits(one)]

    def lead_over_own(self, candidate: Candidate) -> float:
        """Returns the believed gain of a candidate, as a share."""
        own, other = self.belief.forecast([OWN, candidate]).means
        return math.expm1(other - own)

    def _best_of(self, candidates: list[Candidate]) -> Candidate:
        merits = self.belief.forecast(candidates).means - _prices(candidates)
        return candidates[int(merits.argmax())]

    def is_allowed(self, candidate: Candidate) -> bool:
        return candidate not in self._rejected and not any(changes <= candidate for changes in self._blamed)

    def can_run(self, candidate: Candidate) -> bool:
        return self.is_allowed(candidate) and not self._rules_out(candidate)

    # What to try next

    def proposal(self, trials_left: int) -> Candidate | None:
        """Returns the next candidate to try, or None if no trial is worth its start."""
        if not self._has_run(self.space.guess) and self.can_run(self.space.guess):
            return self.space.guess
        at_ceiling = [trial.candidate for trial in self._scored if trial.reading.at_ceiling]
        if enough := [candidate for candidate in at_ceiling if self.is_allowed(candidate)]:
            return self._simpler(min(enough, key=len))
        is_long = len(self.trials) + trials_left >= _LONG_SEARCH
        if not is_long or trials_left > _TRIALS_TO_DECIDE:
            for candidate in self._with_untried_values():
                if self.can_run(candidate):
                    return candidate
        return self._most_informative(trials_left)

    def _has_run(self, candidate: Candidate) -> bool:
        return any(trial.candidate == candidate for trial in self.trials)

    def _simpler(self, candidate: Candidate) -> Candidate | None:
        """Returns the candidate without one of its changes, to see whether that change is needed."""
        for change in reversed(self.space.changes_of(candidate)):
            simpler = candidate - {change}
            if not self._has_run(simpler) and self.can_run(simpler):
                return simpler
        return None

    def untried(self, setting: Setting) -> list[str]:
        """Returns the values that no trial had, except those that lie beyond a clear loser."""
        tried = {setting.value_in(trial.candidate) for trial in self._scored}
        values = [value for value in setting.others if value not in tried]
        allowed = [value for value in values if self.is_allowed(frozenset({Change(setting.name, value)}))]
        return [value for value in allowed if not self._is_beyond_a_loser(setting, value)]

    @property
    def has_untried_values(self) -> bool:
        return any(self.untried(setting) for setting in self.space.settings)

    def _with_untried_values(self) -> Iterator[Candidate]:
        """Yields the leader with each untried value. Every setting gets a turn before any gets another."""
        leader = self.leader()

        def turns_had(setting: Setting) -> int:
            tried = {setting.value_in(trial.candidate) for trial in self.trials}
            return len(tried)

        for setting in sorted(self.space.settings, key=turns_had):
            for value in self.untried(setting):
                yield setting.set_in(leader, value)

    def _is_beyond_a_loser(self, setting: Setting, value: str) -> bool:
        """Says whether a clearly worse amount, or one that failed, lies between the leader's and this one."""
        numbers = setting.numbers
        leader = self.leader()
        leading = setting.value_in(leader)
        if value not in numbers or leading not in numbers:
            return False
        low, high = sorted([numbers[leading], numbers[value]])
        tried = {setting.value_in(trial.candidate) for trial in self.trials}
        for between, number in numbers.items():
            if between in tried and low < number < high:
                rival = setting.set_in(leader, between)
                if not self.is_allowed(rival):
                    return True
                of_leader, of_rival = self.belief.forecast([leader, rival]).means
                if of_rival - of_leader < math.log1p(-CLEAR_LOSS):
                    return True
        return False

    def _most_informative(self, trials_left: int) -> Candidate | None:
        """Returns the contender whose trial is expected to improve the final choice most.

        Only a candidate that ran can win. So if the favourite has not run, it gets the last trial.
        """
        while True:
            contenders = self._contenders()
            if not contenders:
                return None
            favourite = self._best_of(contenders)
            gains = self._expected_gains(contenders)
            if trials_left > 1 and gains.max() > _LEAST_USEFUL_TRIAL:
                chosen = contenders[int(gains.argmax())]
            elif not self._has_run(favourite):
                chosen = favourite
            else:
                return None
            if self.can_run(chosen):
                return chosen
            self.reject(chosen)

    def _contenders(self) -> list[Candidate]:
        """Returns what could still be best: the leader's neighbours, and the mixtures of the closest ones."""
        leader = self.leader()
        ran = [trial.candidate for trial in self._scored]
        changes_that_ran = frozenset(change for candidate in ran for change in candidate)
        neighbours = [
            candidate
            for candidate in self.space.neighbours(leader)
            if candidate <= changes_that_ran and self.is_allowed(candidate)
        ]
        choices = self._closest_choices(leader, neighbours)
        mixtures = []
        for values in itertools.product(*choices.values()):
            mixture = leader
            for setting, value in zip(choices, values, strict=True):
                mixture = setting.set_in(mixture, value)
            mixtures.append(mixture)
        return [
            candidate
            for candidate in dict.fromkeys([*ran, *neighbours, *mixtures])
            if self.is_allowed(candidate) and not self.missed_limits(candidate)
        ]

    def _closest_choices(self, leader: Candidate, neighbours: list[Candidate]) -> dict[Setting, list[str]]:
        """Returns the leader's value and the next best one, for the settings in which they are closest."""
        if not neighbours:
            return {}
        merits = self.belief.forecast(neighbours).means - _prices(neighbours)
        choices: dict[Setting, list[str]] = {}
        for index in np.argsort(-merits, kind="stable"):
            for setting in self.space.settings:
                values = [setting.value_in(leader), setting.value_in(neighbours[index])]
                if len(set(values)) == 2 and len(choices) < _MOST_SETTINGS_IN_DOUBT:
                    choices.setdefault(setting, values)
        return choices

    def _expected_gains(self, contenders: list[Candidate]) -> Array:
        """Returns, for a trial of each contender, by how much the best merit is expected to rise.

        This is known as the knowledge gradient.
        """
        merits = self.belief.forecast(contenders).means - _prices(contenders)
        doubted = self.belief.doubted(noise_too=True)
        forecast = doubted.forecast(contenders)
        surprises = np.sqrt(np.diag(forecast.covariance) + doubted.noise**2)
        # Each row says how far every merit moves, if that row's trial comes out one deviation high.
        moves = forecast.covariance / surprises[:, None]
        best_afterwards = (merits + _OUTCOMES[:, None, None] * moves).max(axis=2)
        gains: Array = best_afterwards.mean(axis=0) - merits.max()
        return gains


def _prices(candidates: list[Candidate]) -> Array:
    return np.array([_PRICE_OF_A_CHANGE * len(candidate) for candidate in candidates])
