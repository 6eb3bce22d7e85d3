"""gratbench from Python. docs/api.md has examples. Bad input raises BadInput."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from gratbench.advice.advise import Advice
from gratbench.advice.advise import advise as advise_on
from gratbench.advice.fit import what_fits
from gratbench.baseline import compare as comparing
from gratbench.baseline.compare import Comparison
from gratbench.baseline.criteria import Criteria
from gratbench.baseline.pin import Baseline, make_pin
from gratbench.baseline.pin_store import CANONICAL, load_baseline
from gratbench.config.sweep import ToleranceConfig as Tolerance
from gratbench.errors import BadInput, JobFailed
from gratbench.history.document import HistoryDocument, document_of
from gratbench.history.findings import make_history
from gratbench.record import Record
from gratbench.remembering import reading_afresh
from gratbench.results import Results
from gratbench.results import load_results as load
from gratbench.runner.confirming import confirmation_of
from gratbench.runner.prices import repriced
from gratbench.runner.sweep import run as run_sweep
from gratbench.runner.tune.story import run_tune
from gratbench.sizing.fit import Fit
from gratbench.tuning.answer import Tuning
from gratbench.tuning.procedure import USUAL_MINUTES
from gratbench.views.export import table_rows

if TYPE_CHECKING:
    from pandas import DataFrame

__all__ = [
    "Advice",
    "BadInput",
    "Comparison",
    "Fit",
    "HistoryDocument",
    "JobFailed",
    "Record",
    "Results",
    "Tolerance",
    "Tuning",
    "advise",
    "compare",
    "fit",
    "frame",
    "history",
    "load",
    "run",
    "tune",
]

advise = reading_afresh(advise_on)
fit = reading_afresh(what_fits)


@reading_afresh
def run(overrides: Sequence[str]) -> Results:
    """Runs and shows a sweep, as `gratbench -m` does with these overrides."""
    _require_texts(overrides)
    return run_sweep(overrides)


@reading_afresh
def tune(
    overrides: Sequence[str],
    flags: Mapping[str, Sequence[object]] | None = None,
    minutes: float = USUAL_MINUTES,
) -> Tuning:
    """Searches for the best settings and proves their gain, as `gratbench tune` does.

    `flags` takes the place of --flag, as in {"max-num-seqs": [64, 256]}. Raises JobFailed if the user's own
    settings give no figure.
    """
    _require_texts(overrides)
    flags = flags or {}
    if not isinstance(flags, Mapping) or not all(isinstance(one, list | tuple) for one in flags.values()):
        raise BadInput('flags: must map each name to a list of values, such as {"max-num-seqs": [64, 256]}')
    as_typed = {
        str(name): [value if isinstance(value, str) else json.dumps(value) for value in values]
        for name, values in flags.items()
    }
    options = [f"--flag={name}={','.join(values)}" for name, values in as_typed.items()]
    return run_tune(overrides, as_typed, minutes, ["tune", *overrides, *options, f"--minutes={minutes}"])


def frame(
    *sweeps: Results, repeats: bool = False, price_hour: float | None = None, price_kwh: float | None = None
) -> "DataFrame":
    """Returns a table with a row for each Record, or with `repeats` for each of its repeats.

    Columns are the Record's own, its config's dotted keys, its environment's, and its metrics. A metric is
    NaN where it is unknown, and for a Record whose status is not ok. A price that is given here takes the
    place of each sweep's own, in the columns of costs.
    """
    import pandas

    _require_loaded(*sweeps)
    prices = {"price_hour": price_hour, "price_kwh": price_kwh}
    settings = [f"selection.{key}={price}" for key, price in prices.items() if price is not None]
    priced_sweeps = [repriced(sweep, settings) for sweep in sweeps]
    return pandas.DataFrame(table_rows(priced_sweeps, repeats))


def compare(
    sweep: Results,
    baseline: Results | str | Path = CANONICAL,
    tolerance: Tolerance | None = None,
    gates: Sequence[str] | None = None,
) -> Comparison:
    """Compares a sweep with a baseline: another sweep or its folder, or a pin's name or file.

    The tolerance and the gates are the sweep's own, unless they are given.
    """
    _require_loaded(sweep)
    if tolerance is not None:
        sweep = replace(sweep, tolerance=tolerance)
    if gates is not None:
        sweep = replace(sweep, gates=list(gates))
    Criteria(sweep.tolerance, sweep.gates).check()
    if isinstance(baseline, Results):
        return comparing.compare(sweep, Baseline(baseline.id, make_pin(baseline)))
    return comparing.compare(sweep, load_baseline(str(baseline)))


def history(*folders: str | Path, metrics: Sequence[str] = ()) -> HistoryDocument:
    """Returns what `history --json` prints for the sweeps in these folders, by default those in results/."""
    if isinstance(metrics, str) or not all(isinstance(folder, str | Path) for folder in folders):
        raise BadInput('history takes folders, and a list such as metrics=["p99_ttft_ms"]')
    found = make_history(folders, metrics)
    confirmation = confirmation_of(found)
    return document_of(found, confirmation.command if confirmation else None)


def _require_texts(overrides: Sequence[str]) -> None:
    if isinstance(overrides, str) or not all(isinstance(override, str) for override in overrides):
        raise BadInput('overrides: must be a list of KEY=VALUE texts, such as ["serving.rate=1,4"]')


def _require_loaded(*sweeps: object) -> None:
    for sweep in sweeps:
        if not isinstance(sweep, Results):
            raise BadInput(f"sweep: must be what api.load(folder) gives, not a {type(sweep).__name__}")
