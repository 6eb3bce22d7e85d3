"""Runs each trial that the search orders as a job of the sweep, and keeps the list of trials.

After `resume`, the search begins again from nothing. It orders the same trials as before, and those that are
in the list are answered from their Records.
"""

import math
import random
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

from gratbench.config import Config
from gratbench.errors import BadInput
from gratbench.fidelity.checks import GATE
from gratbench.record import Record
from gratbench.results import Results
from gratbench.runner.observer import Observer
from gratbench.runner.plan import Plan, make_plan
from gratbench.runner.running import PlanRun
from gratbench.runner.tune.deadline import deadline
from gratbench.runner.tune.search_plan import SearchPlan, fidelity_config, job_of, why_ruled_out, with_draw
from gratbench.stages.capacity import Capacity
from gratbench.stages.fidelity import Fidelity, is_folder
from gratbench.stages.serving import Serving
from gratbench.tuning.answer import TrialEntry, label_of
from gratbench.tuning.bench import Order, Reading
from gratbench.tuning.space import OWN, Candidate

# This much of the budget is kept for stopping the last engine, for MLflow and for the report.
_CLOSING_S = 15.0
_MOST_CLOSING_SHARE = 0.1
_PATIENCE_IN_OWN_TRIALS = 3  # times as long as the user's own settings took to settle and be measured
_ROWS_LEAK = "rows that share a sequence attend to each other, which changes what is learnt"


class SweepBench:
    """The Bench of real engines and trainers. The caller holds the sweep's folder and the cards."""

    def __init__(
        self,
        sweep: Results,
        own: Config,
        search: SearchPlan,
        *,
        held_cards: set[str],
        began: float,
        earlier: Sequence[TrialEntry],
        earlier_left_out: dict[str, str],
        observer: Observer,
        listed: Callable[[TrialEntry], None],
    ) -> None:
        """`began` is when this command began, by time.monotonic. `listed` is called with each new trial."""
        self.entries: list[TrialEntry] = []
        self.left_out = dict(earlier_left_out)
        self._sweep = sweep
        self._own = own
        self._own_plan = make_plan([own])
        self._search = search
        self._held_cards = held_cards
        self._earlier = earlier
        self._observer = observer
        self._listed = listed
        self._zero = began - (earlier[-1].spent_s if earlier else 0)
        self._reference: Record | None = None

    @property
    def seconds_left(self) -> float:
        """Returns the time that was left when the last trial ended, which `resume` will find again."""
        budget_s = 60 * self._search.minutes
        return budget_s - min(_CLOSING_S, _MOST_CLOSING_SHARE * budget_s) - self._spent_at_last_trial_s

    @property
    def _spent_at_last_trial_s(self) -> float:
        return self.entries[-1].spent_s if self.entries else 0

    @property
    def _own_trial_in_search(self) -> TrialEntry:
        """Returns the last trial before the first candidate's.

        An earlier one may have been invalid, or have had other arrivals. A later one may have failed.
        """
        return list(takewhile(lambda entry: not entry.settings, self.entries))[-1]

    @property
    def _is_replaying(self) -> bool:
        return len(self.entries) < len(self._earlier)

    def record_of(self, entry: TrialEntry) -> Record:
        folder = self._sweep.folder / entry.record
        if folder not in self._sweep.latest:
            raise BadInput(f"{folder / 'result.json'} is missing, and tune's later trials were chosen by it")
        return self._sweep.latest[folder]

    def rules_out(self, candidate: Candidate) -> bool:
        label = self._search.space.label(candidate)
        if not self._is_replaying and label not in self.left_out and (why := self._why_ruled_out(candidate)):
            self.left_out[label] = why
        return label in self.left_out

    def _why_ruled_out(self, candidate: Candidate) -> str | None:
        try:
            plan = make_plan([self._search.config_of(self._own, candidate)])
        except BadInput as error:
            return str(error)
        if not {card.uuid for card in job_of(plan).stage.cards} <= self._held_cards:
            return "it needs a card that this sweep does not hold"
        return why_ruled_out(plan, self._own_plan)

    def measure(self, order: Order) -> Reading:
        left_before_s = self.seconds_left
        entry = self._trial(order)
        # An invalid Record blames the measurement, and not the candidate. So it gets one more start.
        if entry.status == "invalid" and order.most_seconds > 2 * entry.seconds:
            spent_s = left_before_s - self.seconds_left
            entry = self._trial(replace(order, most_seconds=order.most_seconds - spent_s))
        if entry.status != "ok":
            return Reading(entry.seconds)
        reading = self._search.goal.reading(self.record_of(entry), order, entry.seconds)
        return replace(reading, measuring_s=entry.measuring_s)

    def keeps_answers(self, candidate: Candidate) -> bool:
        has_stored_reference = is_folder(Fidelity.of(self._own).fidelity.reference)
        if self._reference is None and not has_stored_reference:
            self._reference = self.record_of(self._trial(Order(OWN, "fidelity", self.seconds_left)))
        if self._reference and self._reference.status != "ok":
            label = self._search.space.label(candidate)
            self.left_out[label] = (
                f"its answers cannot be checked, as with your settings {self._reference.reason}"
            )
            return False
        return self._trial(Order(candidate, "fidelity", self.seconds_left)).status == "ok"

    def _trial(self, order: Order) -> TrialEntry:
        if self._is_replaying:
            entry = self._earlier[len(self.entries)]
            if (entry.phase, entry.settings) != (order.phase, self._search.settings_of(order.candidate)):
                raise BadInput(
                    f"{self._sweep.folder} cannot be resumed: its trial {entry.number} is not the one that "
                    "its earlier Records call for, so start a new tuning"
                )
            self.entries.append(entry)
        else:
            self.entries.append(self._run(order))
            self._listed(self.entries[-1])
        return self.entries[-1]

    def _run(self, order: Order) -> TrialEntry:
        began = time.monotonic()
        number = len(self.entries) + 1
        settings = self._search.settings_of(order.candidate)
        plan = self._plan(order, number)
        job = job_of(plan)
        folder = self._sweep.job_folder(number, job.name)
        # A kill may have come between a job's Record and its place in the list. That job is not run again.
        stop_at = self._zero + self._spent_at_last_trial_s + order.most_seconds
        with _Stopwatch(self._observer, stop_at) as stopwatch:
            PlanRun(plan, self._sweep, self._own.launcher).run(stopwatch)
        record = self._sweep.latest[folder]
        seconds = max(time.monotonic() - began, record.duration_s)
        entry = TrialEntry(
            number=number,
            phase=order.phase,
            settings=settings,
            record=folder.name,
            status=record.status,
            seconds=round(seconds, 3),
            spent_s=round(time.monotonic() - self._zero, 3),
            reason=record.reason,
            pair=order.pair,
            measuring_s=round(stopwatch.measuring_s, 3),
        )
        return self._judged(entry, record, order) if record.status == "ok" else entry

    def _plan(self, order: Order, number: int) -> Plan:
        config = self._search.config_of(self._own, order.candidate)
        if order.phase == "fidelity":
            config = fidelity_config(config)
        elif order.expected and self._search.goal.stage == Capacity.name:
            config = _aimed(config, order, number)
        elif order.phase == "search" and order.candidate != OWN and self._search.goal.rate:
            config = _impatient(config, self._own_trial_in_search)
        if self._search.goal.rate:
            config = with_draw(config, order.draw)
        plan = make_plan([config])
        job = job_of(plan)
        settings = self._search.settings_of(order.candidate)
        job.number = number
        job.variant = f"{job_of(self._own_plan).variant} {label_of(settings)}"
        alike = [entry for entry in self.entries if entry.settings == settings]
        job.start = 1 + sum(self.record_of(entry).stage == job.stage.name for entry in alike)
        if order.phase == "fidelity" and self._reference:
            # By itself, the stage would take the most bits as its reference, and only from the same model.
            job.needs = self._reference.point_id
        return plan

    def _judged(self, entry: TrialEntry, record: Record, order: Order) -> TrialEntry:
        """Adds what a valid Record gave."""
        if order.phase == "fidelity":
            if order.candidate == OWN:
                return replace(entry, reason="the reference")
            (gate,) = (verdict for verdict in record.verdicts if verdict.gate == GATE)
            return replace(entry, status="ok" if gate.verdict == "pass" else "rejected", reason=gate.detail)
        goal = self._search.goal
        if why := goal.why_unusable(record) or self._why_learning_changes(record):
            return replace(entry, status="rejected", reason=why)
        reading = goal.reading(record, order, entry.seconds)
        return replace(entry, value=record.value(goal.metric), reason=goal.remark(record, reading))

    def _why_learning_changes(self, record: Record) -> str | None:
        def leaks(trial: Record) -> bool:
            return trial.details.get("rows_isolated") is False

        own_trials = [entry for entry in self.entries if not entry.settings]
        if own_trials and leaks(record) and not leaks(self.record_of(own_trials[-1])):
            return _ROWS_LEAK
        return None


def _aimed(config: Config, order: Order, number: int) -> Config:
    """Begins a capacity search near the expected rate, which saves most of its probes.

    The search finds a rate only to within its tolerance. So the first rate is drawn from within that
    tolerance, which keeps the same error from entering every pair.
    """
    assert order.expected
    capacity = Capacity.of(config).capacity
    offset = random.Random(f"first rate {config.seed} {number}").uniform(-0.5, 0.5)
    first_rate = round(order.expected * (1 + capacity.tolerance) ** offset, 6)
    least = round(order.hopeless_below, 6) if order.hopeless_below else capacity.min_rate
    capacity = replace(capacity, first_rate=first_rate, min_rate=least and min(least, first_rate))
    return replace(config, capacity=capacity)  # type: ignore[call-arg]


def _impatient(config: Config, own_trial: TrialEntry) -> Config:
    """Gives a candidate up early if it cannot settle a rate that the user's own settings did settle.

    The usual wait is two minutes or more, which can be most of a search's time.
    """
    serving = Serving.of(config).serving
    if serving.max_settle_s or own_trial.value is None:
        return config
    patience_s = math.ceil(_PATIENCE_IN_OWN_TRIALS * max(1, own_trial.measuring_s))
    serving = replace(serving, max_settle_s=patience_s)
    return replace(config, serving=serving)


class _Stopwatch(ExitStack, Observer):
    """Passes a job's progress on, times its measuring, and stops it at a time of time.monotonic."""

    def __init__(self, observer: Observer, stop_at: float) -> None:
        super().__init__()
        self._observer = observer
        self._stop_at = stop_at
        self._has_begun = False
        self._measuring_since: float | None = None
        self.measuring_s = 0.0

    def begin(self, what: str) -> None:
        self._observer.begin(what)
        if not self._has_begun:
            self._has_begun = True
            self.enter_context(deadline(self._stop_at - time.monotonic()))

    def advance(self, share: float) -> None:
        self._observer.advance(share)
        self._measuring_since = self._measuring_since or time.monotonic()

    def recorded(self, record: Record, folder: Path) -> None:
        self.close()
        if self._measuring_since:
            self.measuring_s = time.monotonic() - self._measuring_since
        self._observer.recorded(record, folder)
