"""What the first release with `tune` and `import` wrote opens whole."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest
from released import as_migrated

from gratbench import api
from gratbench.tuning.answer import Tuning
from gratbench.views.mlflow import MlflowView

RELEASE = Path(__file__).with_name("released") / "tuned"


@pytest.mark.parametrize(("name", "count"), [("tuning", 10), ("imported", 1)])
def test_records_lose_no_field_and_have_a_report(name, count, cli, tmp_path):
    folder = shutil.copytree(RELEASE / name, tmp_path / "sweep")
    written = [json.loads(path.read_bytes()) for path in sorted(folder.glob("*/result.json"))]
    assert len(written) == count
    for record, fields in zip(api.load(folder).records, written, strict=True):
        assert {key: asdict(record)[key] for key in fields} == as_migrated(fields)
    assert cli("report", folder).code == 0


def test_trials_that_reach_mlflow_later_get_no_prefix(tmp_path, store_here):
    from mlflow import MlflowClient

    sweep = api.load(shutil.copytree(RELEASE / "tuning", tmp_path / "sweep"))
    view = MlflowView("trials", sweep, pytest.fail)
    view.finish()
    client = MlflowClient(f"sqlite:///{store_here}")
    runs = client.search_runs([client.get_run(view.run_id).info.experiment_id], "tags.stage != 'sweep'")
    assert sorted(run.info.run_name for run in runs) == sorted(record.full_name for record in sweep.records)


def test_a_tuning_keeps_its_answer():
    tuning = Tuning.of(api.load(RELEASE / "tuning"))
    assert tuning.verdict == "improved"
    assert tuning.overrides == ["engine.args=[--pace,fast]"]
    assert len(tuning.trials) == 10


def test_an_import_keeps_its_tool():
    (record,) = api.load(RELEASE / "imported").records
    assert record.tool == "vllm bench serve"
