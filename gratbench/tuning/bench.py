"""What the search and the proof need from whoever runs their trials: the real runner, or a simulation."""

from dataclasses import dataclass
from typing import Literal, Protocol

from gratbench.tuning.space import Candidate

# The user's settings hold a rate only if they do so in this many draws of the arrivals. The search goes on
# with the first draw that they miss.
DRAWS_TO_HOLD = 3

# A repeat is a further start of the user's settings, which measures the drift where there is no proof.
Phase = Literal["search", "fidelity", "proof", "repeat"]


@dataclass(frozen=True)
class Reading:
    """What one fresh start of a candidate gave."""

    seconds: float  # that the trial took, with its start
    figure: float | None = None  # the maximised figure; None if the trial failed
    # What the search ranks by, which is above 0. It is the figure, except that it also tells apart two
    # trials whose figures are 0.
    score: float | None = None
    attainment: float | None = None  # the share of requests within the limits, if there are limits
    misses_limits: bool = False  # where the limits are a condition, and not a part of the figure
    at_ceiling: bool = False  # no settings can give a higher figure under this load
    rests_on_arrivals: bool = False  # the figure would differ with other random arrivals
    is_upper_bound: bool = False  # the trial was dropped early, and its true figure is lower
    measuring_s: float = 0  # the part of `seconds` that came after the start-up


@dataclass(frozen=True)
class Order:
    """A trial to run."""

    candidate: Candidate
    phase: Phase
    most_seconds: float  # the trial fails if it takes longer
    expected: float | None = None  # a figure near which the result is likely
    hopeless_below: float | None = None  # the trial may end once its figure is known to be lower
    pair: int | None = None  # in the proof
    draw: int = 0  # trials with the same draw get the same random arrivals


class Bench(Protocol):
    @property
    def seconds_left(self) -> float: ...

    def rules_out(self, candidate: Candidate) -> bool:
        """Says whether the candidate is known not to run. This takes no start."""

    def measure(self, order: Order) -> Reading: ...

    def keeps_answers(self, candidate: Candidate) -> bool:
        """Says whether the candidate passes the fidelity gate against the user's own settings."""
