"""`gratbench sync`: rebuilds sweeps' MLflow runs from their Records."""

import json
from dataclasses import replace
from pathlib import Path

from gratbench.baseline.compare import stored_comparison
from gratbench.cli.arguments import Parser
from gratbench.config import MlflowConfig
from gratbench.config.rules import check_rules
from gratbench.errors import JobFailed
from gratbench.record import write_json
from gratbench.results import load_results, sweep_folder
from gratbench.runner.stored_plan import PLAN_FILE, stored_plan
from gratbench.runner.sweep import sole_writer
from gratbench.views.mlflow import MlflowView
from gratbench.views.mlflow_marks import attach_report, log_comparison


def main(argv: list[str]) -> int:
    parser = Parser(
        prog="gratbench sync",
        description="Logs what MLflow lacks of each sweep, to ./mlflow.db or to MLFLOW_TRACKING_URI.",
    )
    parser.add_argument("folders", nargs="*", metavar="DIR", help="default: the latest sweep")
    parser.add_argument("--experiment", metavar="NAME", help="default: the sweep's mlflow.experiment")
    args = parser.parse_intermixed_args(argv)
    for folder in list(map(sweep_folder, args.folders or [None])):
        tracking = stored_plan(folder).configs[0].mlflow if (folder / PLAN_FILE).exists() else MlflowConfig()
        tracking.experiment = tracking.experiment if args.experiment is None else args.experiment
        check_rules(tracking, tracking, "mlflow.")
        with sole_writer(folder):
            _sync(folder, tracking.experiment)
    return 0


def _sync(folder: Path, experiment: str) -> None:
    results, failures = load_results(folder), list[str]()
    comparison = stored_comparison(results)
    view = MlflowView(experiment, results.id, results.arguments, failures.append)
    view.open({results.folders[record.fingerprint]: record for record in results.records})
    if view.run_id:
        summary = json.loads((folder / "sweep.json").read_bytes())
        write_json(folder / "sweep.json", summary | {"mlflow_run": view.run_id})
        view.finish(folder, results.finished)
    results = replace(results, mlflow_run=view.run_id)
    if comparison:
        log_comparison(results, comparison, failures.append)
    if (report := folder / "report.html").is_file():
        attach_report(results, report.read_text(encoding="utf-8"), failures.append)
    if failures:
        raise JobFailed(failures[0].rpartition(";")[0])
    print(f"MLflow has the {len(results.records)} Records of {folder}")
