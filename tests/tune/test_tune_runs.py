"""Whole tunings of a real process that stands in for vLLM."""

import json
import shlex
from dataclasses import replace
from pathlib import Path

import pytest
import yaml
from tunable_engine import TOKEN_S, with_tunable_program

from gratbench import api
from gratbench.runner.tune import trials
from gratbench.tuning.answer import Tuning

pytestmark = pytest.mark.timed

SHORT = [
    "repeats=1",
    "serving.duration_s=0.3",
    "fidelity.rows=4",
    "fidelity.max_tokens=2",
    "output_dir=tuning",
]
NO_VIEWS = ["mlflow.enabled=false", "report.html=false"]


@pytest.fixture
def tunable(engine):
    return [*with_tunable_program(engine), *SHORT]


def interrupt_before_trial(number, monkeypatch):
    run = trials.SweepBench._run

    def interrupted_once(bench, order):
        if len(bench.entries) + 1 == number:
            monkeypatch.setattr(trials.SweepBench, "_run", run)
            raise KeyboardInterrupt
        return run(bench, order)

    monkeypatch.setattr(trials.SweepBench, "_run", interrupted_once)


def test_an_interrupted_tuning_proves_the_fastest_sound_variant(cli, tunable, monkeypatch, tmp_path):
    interrupt_before_trial(4, monkeypatch)
    paces = ["--flag", "pace=dies,damaged,fast"]
    first = cli("tune", *tunable, "mlflow.enabled=false", "serving.concurrency=4", *paces)
    assert first.code == 130
    before = Tuning.of(api.load("tuning")).trials

    run = cli("resume", "tuning")
    assert run.code == 0, run.out + run.err
    sweep = api.load("tuning")
    tuning = Tuning.of(sweep)
    assert tuning.trials[:3] == before
    assert len(sweep.records) == len(tuning.trials)
    assert [trial.status for trial in tuning.trials if trial.label == "pace=dies"] == ["failed"]
    assert "pace=damaged is not recommended, as it failed the fidelity gate" in run.out
    assert tuning.overrides == ["engine.args=[--pace,fast]"], run.out
    assert tuning.command.endswith("--pace fast")
    assert 0.2 < tuning.gain.value < TOKEN_S["usual"] / TOKEN_S["fast"] - 1
    assert (tmp_path / "tuning/report.html").exists()

    again = shlex.split(run.out.partition("To measure it again:")[2].splitlines()[1])
    assert "--pace fast" in cli(*again[3:], "--plan").out
    assert "holds the trials of `tune`" in cli("pin", "tuning").err


def test_settings_that_hold_the_rate_are_kept_and_land_in_mlflow(cli, tunable, store_here):
    from mlflow import MlflowClient

    load = ["serving.rate=20", "serving.slo.tpot_ms=500"]
    run = cli("tune", "--json", *tunable, "report.html=false", *load)
    answer = json.loads(run.out)
    assert (answer["verdict"], answer["gain"], answer["overrides"]) == ("kept", None, [])
    assert "already hold your limits" in answer["summary"]
    assert "the sustainable rate" in cli(*shlex.split(answer["next_command"])[3:], "--plan").out
    assert [record.config["seed"] for record in api.load("tuning").records] == [0, 1, 2]
    assert "The busy spells of the arrivals lasted at most 0.3 s" in " ".join(answer["notes"])
    assert yaml.safe_load(Path(answer["experiment"]).read_text())["repeats"] == 3
    parent = MlflowClient(f"sqlite:///{store_here}").get_run(api.load("tuning").mlflow_run)
    assert "Keep your settings" in parent.data.tags["mlflow.note.content"]


def test_kept_settings_are_said_to_miss_the_limits_at_a_rate(cli, tunable):
    load = ["serving.rate=20", "serving.output_len=8", "serving.slo.tpot_ms=30"]
    run = cli("tune", *tunable, *NO_VIEWS, *load, "--flag", "pace=dies")
    assert "Keep your settings" in run.out
    assert "Your settings do not hold your limits at this rate" in run.out


def test_at_a_rate_a_candidate_gets_less_time_to_settle_and_each_pair_new_arrivals(cli, tunable, monkeypatch):
    interrupt_before_trial(6, monkeypatch)
    load = ["serving.rate=20", "serving.output_len=8", "serving.slo.tpot_ms=30"]
    cli("tune", *tunable, *NO_VIEWS, *load, "seed=7", "--flag", "pace=fast")
    sweep = api.load("tuning")
    listed = Tuning.of(sweep).trials
    own_s = listed[0].measuring_s
    own_wait, candidate_wait = (record.config["serving"]["max_settle_s"] for record in sweep.records[:2])
    assert own_wait is None
    assert 3 * own_s <= candidate_wait <= 3 * own_s + 3
    assert listed[-1].pair
    seeds = [record.config["seed"] for record in sweep.records]
    assert seeds == [9 + trial.pair if trial.pair else 7 for trial in listed]
    assert len({(record.name, record.start) for record in sweep.records}) == len(listed)


def test_a_candidate_s_time_to_settle_follows_the_arrivals_that_it_gets(cli, tunable, monkeypatch):
    measure = trials.SweepBench.measure

    def lucky_and_slow_on_the_first_draw(bench, order):
        reading = measure(bench, order)
        if order.draw > 0:
            return reading
        bench.entries[-1] = replace(bench.entries[-1], measuring_s=100)
        return replace(reading, at_ceiling=True)

    monkeypatch.setattr(trials.SweepBench, "measure", lucky_and_slow_on_the_first_draw)
    interrupt_before_trial(4, monkeypatch)
    load = ["serving.rate=20", "serving.output_len=8", "serving.slo.tpot_ms=30"]
    cli("tune", *tunable, *NO_VIEWS, *load, "--flag", "pace=fast")
    sweep = api.load("tuning")
    assert [record.config["seed"] for record in sweep.records] == [0, 1, 1]
    own_s = Tuning.of(sweep).trials[1].measuring_s
    assert 3 * own_s <= sweep.records[2].config["serving"]["max_settle_s"] <= 3 * own_s + 3


def test_a_start_that_hangs_ends_with_the_budget(tunable, cli):
    hanging = [*tunable, *NO_VIEWS, "serving.concurrency=4", "engine.args=[--pace,hangs]"]
    with pytest.raises(api.JobFailed, match=r"your own settings gave no figure.*more time than --minutes"):
        api.tune(hanging, {"max-num-seqs": [64]}, minutes=0.02)
