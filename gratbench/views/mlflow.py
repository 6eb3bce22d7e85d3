"""Logs a sweep to MLflow as a parent run with a child for each Record. Logging again adds what is missing."""

import json
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from gratbench.baseline.compare import stored_comparison
from gratbench.errors import JobFailed
from gratbench.metrics import Unknown
from gratbench.processes.signals import uninterrupted
from gratbench.record import Record, digest, flatten, write_json
from gratbench.results import Results, earlier_attempts, load_results
from gratbench.verdicts.analysis import Analysis
from gratbench.verdicts.cost import Cost
from gratbench.verdicts.gap import Explanation
from gratbench.verdicts.scaling import Scaled
from gratbench.verdicts.speculation import GAIN
from gratbench.views import mlflow_store as store
from gratbench.views.cost import cost_labels
from gratbench.views.curves import QUALITY_FAILED
from gratbench.views.mlflow_files import attach
from gratbench.views.mlflow_labels import chart_points, description, lead, outcome, parent_name, sweep_name
from gratbench.views.selection import QUALITY_FILES
from gratbench.views.withheld import reasons_of

_LONGEST_VALUE = 5000  # within MLflow's limits for a tag and for a parameter
_LONGEST_NAME = 230  # MLflow allows 250 characters, and marks may follow
_NO_RECORD = " [Record deleted]"
_NAME = "mlflow.runName"
_DESCRIPTION = "mlflow.note.content"


@dataclass
class _Child:
    """The MLflow run of one Record."""

    id: str
    tags: dict[str, str]
    fully_logged: bool  # ending a run is the last step, so a half-logged run is still RUNNING
    has_record: bool = False  # stays False if the run's Record is no longer in the sweep


class MlflowView:
    """Logs one sweep. After a failure, only `finish` tries again, as each try could time out."""

    def __init__(
        self, experiment: str, sweep: Results, warn: store.Warn, planned: Sequence[str] = ()
    ) -> None:
        """`planned` are the names of the jobs that are still to run."""
        self._experiment_name = experiment
        self._sweep = sweep
        self._warn = warn
        # A trial of `tune` is already named by what it changes, so it needs no prefix to tell it apart.
        self._names = [] if sweep.tune else [*planned, *(record.name for record in sweep.records)]
        self._children: dict[tuple[str, int], _Child] = {}
        self._warned = False
        self.run_id: str | None = None  # None while the store cannot be written

    def open(self) -> None:
        """Finds or makes the parent, and logs the Records that the sweep has so far."""
        self._write_or_warn(self._open)

    def add(self, folder: Path) -> None:
        if self.run_id:
            self._write_or_warn(lambda: self._log_jobs([folder]))

    def finish(self) -> None:
        if self.run_id is None:
            self.open()
        if self.run_id:
            self._write_or_warn(self._log_sweep)

    def _write_or_warn(self, write: Callable[[], None]) -> None:
        """Calls `write`. If it fails, warns once and clears `run_id`, which stops logging until `finish`."""

        def failed(line: str) -> None:
            if not self._warned:
                self._warn(line)
            self._warned = True
            self.run_id = None

        # An interruption would leave the runs RUNNING.
        with uninterrupted(), store.errors_as_warnings(failed), store.own_settings():
            try:
                write()
            except KeyboardInterrupt:
                self.run_id = None  # a transaction may be open, or a new run may be missing from _children
                raise

    def _open(self) -> None:
        self._client = store.open_client()
        with store.lock():
            self._experiment = self._find_or_create_experiment()
        runs = store.find_runs(self._client, self._experiment, "sweep", self._sweep.id)
        parents = [run for run in runs if run.data.tags["stage"] == "sweep"]
        parent = parents[0] if parents else self._new_parent()
        self._children = {}
        for run in runs:
            tags = run.data.tags
            if "fingerprint" in tags:
                child = _Child(run.info.run_id, tags, fully_logged=run.info.status != "RUNNING")
                self._children[tags["fingerprint"], run.info.start_time] = child
        self.run_id = parent.info.run_id
        self._client.update_run(self.run_id, "RUNNING")
        self._log_jobs(list(self._sweep.latest))

    def _find_or_create_experiment(self) -> str:
        """Returns the experiment's id."""
        if experiment := self._client.get_experiment_by_name(self._experiment_name):
            store.require_active(experiment)
            return str(experiment.experiment_id)
        kind = {"mlflow.experimentKind": "custom_model_development"}  # or else the UI opens on traces
        experiment_id = self._client.create_experiment(self._experiment_name, tags=kind)
        store.follow_folder()  # also mends an artifact path that MLflow has misspelt
        return str(experiment_id)

    def _new_parent(self) -> Any:
        began = min((record.started for record in self._sweep.latest.values()), default=time.time())
        last_parents = self._client.search_runs([self._experiment], "tags.stage = 'sweep'", max_results=1)
        previous = last_parents[0].data.tags.get("arguments", "").split() if last_parents else []
        subject = sweep_name(self._sweep.arguments, previous)
        name = " · ".join(filter(None, [self._sweep.folder.name, subject]))[:_LONGEST_NAME]
        tags = {
            "sweep": self._sweep.id,
            "stage": "sweep",
            "arguments": _text(" ".join(self._sweep.arguments)),
            "subject": subject,
            "name_digest": digest(name),
        }
        return self._client.create_run(self._experiment, int(1000 * began), tags, name)

    def _log_jobs(self, folders: Sequence[Path]) -> None:
        """Logs a run for each attempt of these jobs: the earlier attempts first, and then the latest."""
        # A variant's quality is checked before its speed is measured, so the verdict is at hand.
        analysis = Analysis.of(self._sweep)
        for folder in folders:
            for earlier in earlier_attempts(folder):
                files = [folder / f"attempt-{earlier.attempt}{suffix}" for suffix in (".json", "")]
                self._log_record(earlier, files, f"attempt {earlier.attempt}")
            record = self._sweep.latest[folder]
            quality_verdict = analysis.quality_of(record)
            files = [p for p in folder.iterdir() if p.is_file() and not p.name.startswith("attempt-")]
            self._log_record(
                record, files, QUALITY_FAILED if quality_verdict == "fail" else None, quality_verdict
            )

    def _log_record(
        self, record: Record, files: list[Path], mark: str | None, quality_verdict: str | None = None
    ) -> None:
        from mlflow.entities import Param

        child = self._labelled_child(record, self._labels(record, mark, quality_verdict))
        child.has_record = True
        if child.fully_logged:
            return
        params = [Param(name, _text(value)) for name, value in flatten(record.config).items()]
        self._client.log_batch(child.id, params=params)
        self._log_metrics(child.id, _figures(record), record)
        attach(self._client, child.id, files)
        status = "FINISHED" if record.status == "ok" else "FAILED"
        self._client.set_terminated(child.id, status, _ended_ms(record))
        child.fully_logged = True

    def _labels(self, record: Record, mark: str | None, quality_verdict: str | None) -> dict[str, str]:
        """Returns those tags of a Record's run that later Records can change."""
        name = self._name(record)
        if mark:
            name += f" [{mark}]"
        load = record.details.get("load")
        if load in ("overloaded", "unsettled"):
            name += f" [{load}]"
        labels = {_NAME: name, "mlflow.parentRunId": str(self.run_id)}
        if quality_verdict:
            labels["verdict.quality"] = quality_verdict
        return labels

    def _labelled_child(self, record: Record, labels: dict[str, str]) -> _Child:
        """Finds or makes the Record's run, and brings its labels up to date."""
        key = _run_key(record)
        if key not in self._children:
            tags = _tags(record) | labels
            run = self._client.create_run(self._experiment, _started_ms(record), tags)
            self._children[key] = _Child(run.info.run_id, tags, fully_logged=False)
        child = self._children[key]
        for name, value in labels.items():
            if child.tags.get(name) != value:
                self._client.set_tag(child.id, name, value)
        child.tags = child.tags | labels
        return child

    def _name(self, record: Record) -> str:
        """Returns the name of the Record's run. An existing run keeps the prefix that `lead` first gave."""
        child = self._children.get(_run_key(record))
        if child is None:
            opening = lead(record, self._names, self._sweep.starts)
        else:
            old_lead, has_lead, _ = child.tags[_NAME].partition(f" · {record.stage} ")
            opening = f"{old_lead} · " if has_lead else ""
        return (opening + record.full_name)[:_LONGEST_NAME]

    def _log_sweep(self) -> None:
        assert self.run_id
        analysis = Analysis.of(self._sweep)
        records = self._sweep.records
        self._log_jobs(list(self._sweep.latest))
        if self._sweep.finished:
            self._mark_runs_without_records()
        for record in records:
            if record.fingerprint in analysis.gaps:
                self._log_gap(record, analysis.gaps[record.fingerprint])
            if cost := analysis.cost_of(record):
                self._log_cost(record, cost)
            if (gain := analysis.speculation_gain(record)) is not None:
                self._log_metrics(self._children[_run_key(record)].id, {GAIN: gain}, record)
            if scaled := analysis.scaling_of(record):
                self._log_scaling(record, scaled)
        for point in chart_points(analysis):
            self._log_metrics(self.run_id, point.values, point.record, point.step)
        self._label_parent(analysis)
        if records:
            counts = {"jobs": len(records), "jobs_passed": sum(record.passed for record in records)}
            self._log_metrics(self.run_id, counts, max(records, key=_ended_ms))
        files = [self._sweep.folder / name for name in ("sweep.json", *QUALITY_FILES, "engines")]
        attach(self._client, self.run_id, files)
        # The present time would be wrong for a sweep that is logged later, as by `sync`.
        ended_ms = max(map(_ended_ms, records), default=None)
        self._client.set_terminated(self.run_id, _status_of(self._sweep), ended_ms)

    def _mark_runs_without_records(self) -> None:
        for child in self._children.values():
            if not child.has_record:
                name = child.tags[_NAME].removesuffix(_NO_RECORD)
                self._client.set_tag(child.id, _NAME, name + _NO_RECORD)

    def _log_gap(self, record: Record, explanation: Explanation) -> None:
        run_id = self._children[_run_key(record)].id
        gap = explanation.gap
        # If a point is above its ceiling, the roofline's assumptions are wrong, so the parts are not logged.
        parts = asdict(gap) if gap and not gap.above_ceiling else {}
        figures = {f"gap.{name}": part for name, part in parts.items() if type(part) in (int, float)}
        self._log_metrics(run_id, figures, record)
        self._client.set_tag(run_id, "gap", explanation.sentence)

    def _log_cost(self, record: Record, cost: Cost) -> None:
        run_id = self._children[_run_key(record)].id
        if not isinstance(cost.amount, Unknown):
            self._log_metrics(run_id, {cost.name: cost.amount}, record)
        for name, text in cost_labels(cost).items():
            self._client.set_tag(run_id, name, _text(text))

    def _log_scaling(self, record: Record, scaled: Scaled) -> None:
        run_id = self._children[_run_key(record)].id
        self._log_metrics(run_id, scaled.figures(record), record)
        for name, text in scaled.labels.items():
            self._client.set_tag(run_id, name, _text(text))

    def _log_metrics(self, run: str, values: Mapping[str, float], source: Record, step: int = 0) -> None:
        """Logs the values with the Record's end time.

        The store ignores a value that repeats at the same time and step, so logging again adds nothing.
        """
        from mlflow.entities import Metric

        metrics = [Metric(key, value, _ended_ms(source), step) for key, value in values.items()]
        self._client.log_batch(run, metrics=metrics)

    def _label_parent(self, analysis: Analysis) -> None:
        """Sets the parent's verdict, name and description, but leaves alone what the user has edited."""
        tags = self._client.get_run(self.run_id).data.tags
        labels = {"verdict": outcome(self._sweep), "folder": _text(self._sweep.folder.resolve().name)}
        # A digest is that of the text we last wrote, so a text that does not match it was edited.
        if tags.get("name_digest") == digest(tags.get(_NAME)):
            name = parent_name(self._sweep, tags.get("subject", ""))
            labels |= {_NAME: name, "name_digest": digest(name)}
        if _DESCRIPTION not in tags or tags.get("description_digest") == digest(tags[_DESCRIPTION]):
            text = description(self._sweep, analysis)
            labels |= {_DESCRIPTION: text, "description_digest": digest(text)}
        for key, value in labels.items():
            self._client.set_tag(self.run_id, key, value)


def sync(folder: Path, experiment: str) -> Results:
    """Logs what the store lacks of a sweep: its runs, its comparison and its report."""
    results = load_results(folder)
    failures: list[str] = []
    comparison = stored_comparison(results)
    view = MlflowView(experiment, results, failures.append)
    with uninterrupted():  # the parent is RUNNING between `open` and `finish`
        view.open()
        results.mlflow_run = view.run_id
        if view.run_id:
            summary = json.loads((folder / "sweep.json").read_bytes())
            write_json(folder / "sweep.json", summary | {"mlflow_run": view.run_id})
            view.finish()
    if comparison:
        store.log_comparison(results, comparison, failures.append)
    report = folder / "report.html"
    if report.is_file():
        store.attach_report(results, report.read_text(encoding="utf-8"), failures.append)
    if failures:
        raise JobFailed(failures[0])
    return results


def _run_key(record: Record) -> tuple[str, int]:
    """Identifies a run by its job and start time.

    The attempt number would not do, as a job whose Record was deleted uses the same number again.
    """
    return record.fingerprint, _started_ms(record)


def _status_of(sweep: Results) -> str:
    if not sweep.finished:
        return "KILLED"
    if sweep.tune:  # to a search, a trial that failed is a result
        return "FINISHED"
    return "FINISHED" if all(record.passed for record in sweep.records) else "FAILED"


def _started_ms(record: Record) -> int:
    return int(1000 * record.started)


def _ended_ms(record: Record) -> int:
    return int(1000 * (record.started + record.duration_s))


def _figures(record: Record) -> dict[str, float]:
    """Returns the Record's figures. A status other than ok is a prefix, so charts keep such runs apart."""
    prefix = "" if record.status == "ok" else f"{record.status}."
    return {
        prefix + name: metric.value for name, metric in record.metrics.items() if metric.value is not None
    }


def _tags(record: Record) -> dict[str, str]:
    tags = record.identity | {"fingerprint": record.fingerprint, "attempt": record.attempt}
    tags |= flatten(record.facts, "env.")
    tags |= {f"verdict.{check.gate}": check.verdict for check in record.verdicts}
    tags |= reasons_of(record)
    tags["warnings"] = "\n".join(record.warnings) or None
    return {key: _text(value) for key, value in tags.items() if value is not None}


def _text(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return "null" if value is None else str(value)[:_LONGEST_VALUE]
