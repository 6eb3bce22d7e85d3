"""How long further trials will take, judged by the search's trials so far.

The first trial has the user's own settings. Its start-up may have downloaded or compiled, which no later one
repeats. So its start-up counts only while no other trial has given a figure.

A trial with a figure of 0 does not count either. Its load may never have settled, which takes far longer.
"""

from collections.abc import Sequence
from statistics import median

from gratbench.tuning.search import Trial
from gratbench.tuning.space import OWN, Candidate


class Timing:
    def __init__(self, trials: Sequence[Trial]) -> None:
        self._first = trials[0].reading
        self._later = [trial for trial in trials[1:] if trial.reading.figure]

    @property
    def is_first_guess(self) -> bool:
        """Says whether the first trial is all that there is to judge by."""
        return not self._later

    @property
    def trial_s(self) -> float:
        """Returns the usual time of a trial."""
        if self.is_first_guess:
            return self._first.seconds
        return median(trial.reading.seconds for trial in self._later)

    def pair_s(self, candidate: Candidate) -> float:
        """Returns the time of one pair of the proof. Poor settings can take much longer than good ones."""
        if candidate == OWN:  # the candidate of the proof is yet to be found
            return self.seconds_of(OWN) + self.trial_s
        return self.seconds_of(OWN) + self.seconds_of(candidate)

    def seconds_of(self, candidate: Candidate) -> float:
        """Returns the time of one more trial of the candidate."""
        if times := [trial.reading.seconds for trial in self._later if trial.candidate == candidate]:
            return times[-1]
        if self.is_first_guess:
            return self._first.seconds
        start_up_s = median(trial.reading.seconds - trial.reading.measuring_s for trial in self._later)
        # Other settings may start slowly, but the user's own take no longer than they did at first.
        return min(start_up_s + self._first.measuring_s, self._first.seconds)
