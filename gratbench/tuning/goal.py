"""What `tune` maximises, which follows from the load, and how that figure is read from a Record."""

import math
from dataclasses import dataclass, field
from typing import Literal, Self

from gratbench.config.serving import ServingConfig
from gratbench.errors import BadInput
from gratbench.formatting import counted, number, number_or_unknown
from gratbench.metrics import CONVERSATIONS_PER_S
from gratbench.record import Record
from gratbench.tuning.bench import Order, Reading
from gratbench.tuning.space import OWN

Metric = Literal["sustainable_rate", "request_goodput", "output_throughput", "tokens_per_s"]
_NAMES = {
    "sustainable_rate": "the sustainable rate",
    "request_goodput": "goodput",
    "output_throughput": "output throughput",
    "tokens_per_s": "the training speed",
}
_UNITS = {
    "sustainable_rate": "req/s",
    "request_goodput": "req/s",
    "output_throughput": "tok/s",
    "tokens_per_s": "tok/s",
}
_STAGES = {"sustainable_rate": "capacity", "tokens_per_s": "training"}
_LIMIT_NAMES = {"ttft_ms": "TTFT", "tpot_ms": "TPOT", "e2el_ms": "E2EL"}
_NEARLY_ALL = 0.99  # with this share of the requests within the limits, goodput has nothing left to gain
# Of two settings with no goodput, the one that completes more requests is nearer to having some. So the
# search's score counts each completed request with this weight.
_WEIGHT_OF_COMPLETED = 0.25
_LEAST_SCORE = 1e-6


@dataclass(frozen=True)
class Goal:
    metric: Metric
    limits: dict[str, float] = field(default_factory=dict)  # on latency, in milliseconds
    attainment: float | None = None  # the share of requests that must meet the limits
    rate: float | None = None
    concurrency: int | None = None
    counts_conversations: bool = False  # whether the load's rate is one of conversations

    @classmethod
    def of_serving(cls, serving: ServingConfig, usual_attainment: float) -> Self:
        limits = serving.slo.limits
        attainment = usual_attainment if serving.slo.attainment is None else serving.slo.attainment
        if serving.rate != math.inf:
            if not limits:
                raise BadInput(
                    f"serving.rate={serving.rate:g} needs a limit to tune for, such as "
                    "serving.slo.tpot_ms=50: without one, any settings that keep up serve the same rate"
                )
            return cls("request_goodput", limits, attainment, serving.rate, serving.concurrency)
        if serving.concurrency:
            return cls("output_throughput", limits, attainment if limits else None, None, serving.concurrency)
        if limits:
            return cls("sustainable_rate", limits, attainment)
        raise BadInput(
            "tune needs your load: give serving.concurrency=N, or limits such as serving.slo.tpot_ms=50 "
            "with or without serving.rate=N, or 'stages=[training]'"
        )

    @property
    def stage(self) -> str:
        return _STAGES.get(self.metric, "serving")

    @property
    def name(self) -> str:
        return _NAMES[self.metric]

    @property
    def unit(self) -> str:
        if self.metric == "sustainable_rate" and self.counts_conversations:
            return CONVERSATIONS_PER_S
        return _UNITS[self.metric]

    @property
    def limits_text(self) -> str:
        return " and ".join(f"a {_LIMIT_NAMES[name]} of {ms:,g} ms" for name, ms in self.limits.items())

    @property
    def sentence(self) -> str:
        """Says what is maximised."""
        holding = f"{100 * (self.attainment or 0):g}% of the requests stay within {self.limits_text}"
        if self.metric == "tokens_per_s":
            return "tune maximises the real tokens trained on per second, within the device's memory."
        if self.metric == "sustainable_rate":
            return f"tune maximises the sustainable rate: the highest at which {holding}."
        if self.metric == "request_goodput" and self.counts_conversations:
            return (
                f"tune maximises goodput: at {self.rate:g} new conversations per second, "
                f"how many requests per second stay within {self.limits_text}."
            )
        if self.metric == "request_goodput":
            return (
                f"tune maximises goodput: of {self.rate:g} requests per second, "
                f"how many stay within {self.limits_text}."
            )
        throughput = f"tune maximises the output throughput of {counted(self.concurrency or 1, 'user')}"
        return f"{throughput}, while {holding}." if self.limits else f"{throughput}."

    def holds_limits(self, attainment: float | None) -> bool:
        return _reaches(attainment, self.attainment)

    def why_unusable(self, record: Record) -> str | None:
        """Says why a trial's Record gives no figure."""
        if record.status != "ok":
            return record.reason
        if self.metric == "output_throughput" and not record.settled:
            return "the load did not settle"
        may_have_none = self.metric == "sustainable_rate" or not record.settled
        if record.value(self.metric) is None and not may_have_none:
            return record.metrics[self.metric].reason
        return None

    def reading(self, record: Record, order: Order, seconds: float) -> Reading:
        """Returns what a usable Record gave."""
        figure = record.value(self.metric) or 0.0  # no rate held the limits, or no request did for long
        attainment = record.value("slo_attainment")
        if self.metric == "sustainable_rate":
            return _capacity_reading(record, order, seconds)
        if self.metric == "request_goodput":
            score = figure + _WEIGHT_OF_COMPLETED * (record.value("request_throughput") or 0)
            # The user's own settings need no tuning once they hold the share that was asked for.
            enough = self.attainment if order.candidate == OWN else max(self.attainment or 0, _NEARLY_ALL)
            return Reading(
                seconds,
                figure,
                max(score, _LEAST_SCORE),
                attainment,
                at_ceiling=_reaches(attainment, enough),
                rests_on_arrivals=record.config["serving"]["arrival"] != "constant",
            )
        if self.limits and not self.holds_limits(attainment):
            score = progress_score(figure, attainment or 0)
            return Reading(seconds, figure, max(score, _LEAST_SCORE), attainment, misses_limits=True)
        return Reading(seconds, figure, max(figure, _LEAST_SCORE), attainment)

    def remark(self, record: Record, reading: Reading) -> str | None:
        """Returns what there is to know of a trial's figure, or why it has none."""
        if reading.is_upper_bound:
            return f"below {number(reading.figure or 0)} {self.unit}, so it was dropped early"
        if self.metric == "sustainable_rate":
            return None if reading.figure else "no rate held the limits"
        if not record.settled:
            completed = number_or_unknown(record.value("request_throughput"))
            return f"{record.details['load']}, with {completed} req/s completed"
        if reading.attainment is None:
            return None
        within = f"{reading.attainment:.1%} within the limits"
        return f"only {within}" if reading.misses_limits else within


def progress_score(throughput: float, attainment: float) -> float:
    """Returns the throughput, in which the requests that missed the limits count for less."""
    return throughput * (_WEIGHT_OF_COMPLETED + attainment) / (_WEIGHT_OF_COMPLETED + 1)


def _reaches(attainment: float | None, required: float | None) -> bool:
    # Rounding keeps a floating-point error from failing a share that is exactly the required one.
    return attainment is not None and round(attainment, 12) >= (required or 0)


def _capacity_reading(record: Record, order: Order, seconds: float) -> Reading:
    held = record.value("sustainable_rate")
    broke = record.value("unsustainable_rate")
    if held:
        # If no rate broke the limits, the search ended at capacity.max_rate.
        return Reading(seconds, held, held, record.value("slo_attainment"), at_ceiling=broke is None)
    if broke and order.hopeless_below:
        return Reading(seconds, broke, broke, is_upper_bound=True)
    return Reading(seconds, 0.0, _LEAST_SCORE)
