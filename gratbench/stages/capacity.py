"""The highest rate at which a load settles and holds `serving.slo`.

`serving.slo` holds the user's limits on latency. The search tries one rate after another, and each try is a
probe. It ends with a Bracket: the highest rate that `held` the limits, and the lowest that `broke` them.
"""

import math
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from gratbench.config import Config
from gratbench.config.capacity import CapacityConfig, FallbackLimits
from gratbench.errors import BadInput
from gratbench.formatting import Tile, cells_of
from gratbench.load.capacity import Bracket, search
from gratbench.load.passes import raise_open_file_limit
from gratbench.load.stored_rows import MEASURED_FILE, StoredRows
from gratbench.load.table import table_of
from gratbench.metrics import CONVERSATIONS_PER_S, Readings, Unknown, known, speed
from gratbench.record import Record
from gratbench.stages.base import Outcome, Repeat
from gratbench.stages.capacity_probes import FIGURES_AT_CAPACITY, Prober
from gratbench.stages.display import Display, TerminalRow
from gratbench.stages.harness import Harness
from gratbench.stages.load_comparer import LIMIT_KEYS, SHAPE_KEYS, CapacityComparer
from gratbench.stages.prediction import predicted_capacity
from gratbench.stages.speculation import Drafting, add_speculation
from gratbench.stages.under_load import UnderLoad

# The search goes no lower than the rate that keeps the server busy for this share of the time. Requests then
# seldom overlap, so a lower rate would not make the limits easier to meet.
_LEAST_BUSY_SHARE = 1 / 8
_SLOWEST_TRACE = 1 / 16  # a trace is slowed to no less than this share of the search's first speed
# Attainment is the share of requests that meet the limits. If 0 were required, any latency would pass.
_LOWEST_REQUIRED_ATTAINMENT = 0.01
# With fewer requests in a probe, the searches of benchmarks/steady_state.py are often over 10% off.
_FEWEST_REQUESTS_OF_AN_EXACT_PROBE = 200


class CapacityDisplay(Display):
    def rows(self, record: Record) -> list[TerminalRow]:
        (rates,) = super().rows(record)
        titles = {
            "sustainable_trace_speed": "Sustainable speed (× the trace)",
            "unsustainable_trace_speed": "Unsustainable speed (× the trace)",
        }
        return [TerminalRow(rates.label, cells_of(record, titles) | rates.cells)]

    def notes(self, records: list[Record]) -> list[str]:
        return list(dict.fromkeys(map(_meaning_of_sustainable, records)))

    def tiles(self, record: Record) -> list[Tile]:
        rate = Tile.of("Sustainable rate", record, "sustainable_rate")
        if "sustainable_trace_speed" not in record.metrics:
            return [rate]
        return [Tile.of("Sustainable trace speed", record, "sustainable_trace_speed"), rate]


def _meaning_of_sustainable(record: Record) -> str:
    slo = record.config["serving"]["slo"]
    limits = [f"{name}={limit:g}" for name, limit in slo.items() if name.endswith("_ms") and limit]
    attainment = record.config["capacity"]["attainment"]
    return f"A rate is sustainable if {100 * attainment:g}% of the requests meet {' and '.join(limits)}."


@dataclass
class Capacity(UnderLoad):
    name = "capacity"
    metrics: ClassVar = {
        "sustainable_rate": speed("req/s"),
        "unsustainable_rate": speed("req/s"),
        "sustainable_trace_speed": speed("×"),
        "unsustainable_trace_speed": speed("×"),
    }
    workload_keys = (*SHAPE_KEYS, *LIMIT_KEYS, "capacity.attainment")
    gated = ("sustainable_rate",)
    headlines: ClassVar = {"sustainable_rate": "Sustainable rate", "unsustainable_rate": "Unsustainable rate"}
    comparer_class = CapacityComparer
    display_class = CapacityDisplay

    capacity: CapacityConfig

    @classmethod
    def of(cls, config: Config) -> Self:
        """Returns the search that a config asks for.

        The search chooses its own rates and durations, so those keys are reset. Configs that differ only in
        them then give equal jobs, which run once.
        """
        job = super().of(config)
        serving = job.serving
        capacity = job.capacity
        slo = job.serving.slo
        if not serving.trace:
            requests = None if serving.duration_s else serving.requests
            serving = replace(serving, rate=math.inf, requests=requests, duration_s=None)
        if not slo.limits:
            slo = replace(slo, **vars(capacity.fallback))
        if slo.attainment is not None:
            capacity = replace(capacity, attainment=max(_LOWEST_REQUIRED_ATTAINMENT, slo.attainment))
        # The fallback limits were copied into `slo` if they were needed, so they no longer tell jobs apart.
        return replace(
            job, serving=replace(serving, slo=slo), capacity=replace(capacity, fallback=FallbackLimits())
        )

    @property
    def unused_keys(self) -> list[str]:
        """Returns the keys that a search ignores.

        Each probe sizes itself. Only a dataset or a trace is sampled by `requests`.
        """
        unused = [*super().unused_keys, "serving.max_failed_share", "serving.slo.attainment"]
        if self.serving.dataset == "synthetic" and not self.serving.trace:
            unused.append("serving.requests")
        if self.serving.arrival != "bursty":
            unused.append("serving.burstiness")
        return unused

    def check(self) -> None:
        raise_open_file_limit()
        if not self.serving.slo.limits:
            raise BadInput("serving.slo: the capacity stage needs a limit, such as serving.slo.ttft_ms=500")
        if (self.capacity.min_rate or 0) > self.capacity.max_rate:
            raise BadInput(f"capacity.min_rate is above capacity.max_rate={self.capacity.max_rate:g}")
        super().check()

    def prepare(self) -> list[str]:
        warnings = super().prepare()
        if self.serving.trace and self.workload.rate == math.inf:
            raise BadInput(
                "serving.trace: all its requests come at one time, so it has no speed to search for"
            )
        return warnings

    def estimated_tokens(self) -> None:
        """A search chooses its rates as it goes, so its tokens are not known beforehand."""

    def set_up(self, harness: Harness) -> Prober:
        return Prober(self.warm_session(harness), self.workload, self.capacity, harness)

    def measure(self, harness: Harness, prober: Prober, number: int) -> Repeat:
        bracket = self._search(prober)
        readings = self._readings(bracket, prober)
        if prober.stopped:
            return Repeat(readings, ends_job=True)
        warnings = []
        limits = ", ".join(f"{name}={limit:g}" for name, limit in self.serving.slo.limits.items())
        if prober.misses_alone:
            warnings.append(f"no rate met serving.slo ({limits}): even a request that came alone missed it")
        elif bracket.held is None:
            lowest = self.workload.rate_in_words(bracket.broke or 0)
            warning = f"no rate met serving.slo ({limits}), down to {lowest}"
            if self.serving.trace:
                warning += ": a lower serving.trace_speed starts the search lower"
            warnings.append(warning)
        elif bracket.broke is None:
            warnings.append(
                "even capacity.max_rate met the limits, so the sustainable rate is only a lower bound"
            )
        return Repeat(readings, warnings)

    def conclude(self, harness: Harness, prober: Prober, repeats: list[Repeat]) -> Outcome:
        outcome = self.about_traffic(prober.session)
        outcome.checks = prober.checks
        outcome.details |= {"probes": prober.log, "load": "counted" if self.serving.trace else "steady"}
        outcome.warnings += prober.overruns + self._few_requests_warnings(prober)
        if self.workload.counts_conversations:
            outcome.units = dict.fromkeys(("sustainable_rate", "unsustainable_rate"), CONVERSATIONS_PER_S)
        if prober.log:
            rows = StoredRows(harness.folder / MEASURED_FILE, first_byte=0)  # of all probes
            drafting = Drafting.of(prober.session.server, table_of(rows, limits={}), grown={})
            outcome.readings |= drafting.readings
            add_speculation(outcome, prober.session, drafting, rows)
        for rate, failed in prober.failures_by_retried_rate.items():
            load = self.workload.rate_in_words(rate)
            outcome.warnings.append(f"{failed:,} requests failed at {load}, so that probe was tried again")
        return outcome

    def _few_requests_warnings(self, prober: Prober) -> list[str]:
        """Warns if the server is so slow that a handful of requests decided the answer."""
        held = [probe for probe in prober.log if probe["holds"]]
        if not held or self.serving.trace or self.serving.arrival == "constant":
            return []
        highest = max(held, key=lambda probe: probe["rate"])
        if highest["requests"] >= _FEWEST_REQUESTS_OF_AN_EXACT_PROBE:
            return []
        return [
            f"only {highest['requests']} requests decided the sustainable rate, and in simulations such a "
            "rate was up to 45% off: a long run checks it, with 'stages=[serving]' "
            f"serving.rate={highest['rate']:.3g} serving.requests=1000 repeats=1"
        ]

    def _search(self, prober: Prober) -> Bracket:
        """Chooses the first and the lowest rate, and searches. The Bracket is empty if it cannot begin."""
        latency_s = prober.lone_latency_s()
        if prober.misses_alone:
            return Bracket(None, None)
        capacity = self.capacity
        first = capacity.first_rate or self._estimated_rate(prober, latency_s)
        if prober.stopped:
            return Bracket(None, None)
        if capacity.min_rate:
            lowest = capacity.min_rate
            first = max(first, lowest)
        elif self.serving.trace:
            lowest = _SLOWEST_TRACE * min(first, capacity.max_rate)
        else:
            lowest = _LEAST_BUSY_SHARE / latency_s
        return search(prober.holds, first, lowest, capacity.max_rate, capacity.tolerance)

    def _estimated_rate(self, prober: Prober, latency_s: float) -> float:
        if self.serving.trace:
            return self.workload.rate
        predicted = predicted_capacity(self, prober.session.server) if self.backend.simulated else None
        return predicted or prober.scouted_rate(latency_s)

    def _readings(self, bracket: Bracket, prober: Prober) -> Readings:
        none_held = Unknown("no rate met the limits")
        at_limit = (
            prober.readings_by_held_rate[bracket.held]
            if bracket.held
            else dict.fromkeys(FIGURES_AT_CAPACITY, none_held)
        )
        why_none_broke = "no rate that was tried broke the limits" if bracket.held else "no rate was tried"
        readings: Readings = {
            "sustainable_rate": known(bracket.held, none_held.reason),
            "unsustainable_rate": known(bracket.broke, why_none_broke),
        }
        if self.serving.trace:
            readings["sustainable_trace_speed"] = known(self._trace_speed(bracket.held), none_held.reason)
            readings["unsustainable_trace_speed"] = known(self._trace_speed(bracket.broke), why_none_broke)
        return readings | at_limit

    def _trace_speed(self, rate: float | None) -> float | None:
        """Returns the speed at which the trace has this rate."""
        if rate is None:
            return None
        recorded_rate = self.workload.rate / self.serving.speed
        return rate / recorded_rate
