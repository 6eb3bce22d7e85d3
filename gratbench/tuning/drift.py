"""Measures the drift, which is how much a figure varies between starts of the same settings."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from gratbench.tuning.belief import Observation
from gratbench.tuning.space import Candidate
from gratbench.verdicts.regression import CONFIDENCE

_FEWEST_REPEATED_STARTS = 3  # fewer say next to nothing of the drift
_LEAST_DRIFT = 0.02  # a few starts can agree by chance, so no interval rests on less drift than this


@dataclass(frozen=True)
class Drift:
    size: float  # the standard deviation between starts, as a share
    repeated_starts: int  # the starts of settings that had run before, which are the degrees of freedom

    @property
    def deviations(self) -> float:
        """Returns how many standard errors an interval reaches to each side. Few starts make it wider."""
        from scipy.special import stdtrit  # imported late, as the import takes half a second

        return float(stdtrit(self.repeated_starts, (1 + CONFIDENCE) / 2))


def missing_repeats(observations: Sequence[Observation]) -> int:
    """Returns how many more starts must repeat earlier settings before the drift can be measured."""
    return max(0, _FEWEST_REPEATED_STARTS - _repeated_starts(observations))


def _repeated_starts(observations: Sequence[Observation]) -> int:
    return len(observations) - len({observation.candidate for observation in observations})


def measured_drift(observations: Sequence[Observation]) -> Drift | None:
    """Returns the drift, pooled over all candidates, or None if too few starts were repeated."""
    if missing_repeats(observations):
        return None
    logarithms: dict[Candidate, list[float]] = defaultdict(list)
    for observation in observations:
        logarithms[observation.candidate].append(math.log(observation.score))
    repeated_starts = _repeated_starts(observations)
    sum_of_squares = 0.0
    for starts in logarithms.values():
        mean = fmean(starts)
        sum_of_squares += sum((start - mean) ** 2 for start in starts)
    size = math.sqrt(sum_of_squares / repeated_starts)
    return Drift(max(size, _LEAST_DRIFT), repeated_starts)
