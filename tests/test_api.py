"""The Python API, and its page in the docs."""

import json
import re
import shutil
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import pytest
from sweeps import bandwidth, loop, save

from gratbench import api


def test_the_example_in_the_docs_runs(cli, tmp_path, capsys):
    save(tmp_path / "results/before", loop(64)), save(tmp_path / "results/after", loop(64, tpot=10.5))
    page = (Path(__file__).parents[1] / "docs/api.md").read_text()
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {})
    assert capsys.readouterr().out.endswith("regressed False\nTrue\n")


def test_the_frame_has_no_figure_of_an_invalid_record(tmp_path):
    sweep = save(tmp_path / "a", bandwidth(), loop(1, tpot=[9, 10, 14]), loop(8, status="invalid"))
    table = api.frame(sweep)
    assert table["mean_tpot_ms"].fillna(-1).tolist() == [-1, 11, -1]
    assert table["serving.rate"].max() == float("inf")
    assert table["status"][2] == "invalid"
    by_repeat = api.frame(sweep, repeats=True).dropna(subset="mean_tpot_ms")
    assert by_repeat[["repeat", "mean_tpot_ms"]].to_numpy().tolist() == [[1, 9], [2, 10], [3, 14]]


@pytest.mark.parametrize("function", [api.compare, api.frame])
def test_a_folder_in_place_of_a_sweep_is_told_to_be_loaded(function):
    with pytest.raises(api.BadInput, match=r"api\.load\(folder\) gives, not a str"):
        function("results/after")


def test_fit_is_the_command_s_answer_and_has_its_checks(cli):
    printed = json.loads(
        cli("fit", "qwen3-8b", "--gpu=5090", "--precision=fp8", "--seq-len=512", "--json").out
    )
    answer = api.fit("qwen3-8b", gpu="5090", precision="fp8", seq_len=512)
    assert {"model": "qwen3-8b"} | json.loads(json.dumps(asdict(answer))) == printed
    with pytest.raises(api.BadInput, match="concurrency"):
        api.fit("qwen3-8b", gpu="5090", concurrency=0)


@pytest.mark.usefixtures("cli")
def test_each_run_sends_what_the_dataset_holds_by_then(fake, point, tmp_path):
    server = fake()
    dataset = tmp_path / "prompts.csv"
    keys = [key for key in point(server.url) if not key.startswith("serving.input_len")]
    for prompt in ("The first question", "The edited question"):
        dataset.write_text(f"prompt\n{prompt}\n")
        api.run([*keys, f"serving.dataset={dataset}", "mlflow.enabled=false", "report.html=false"])
        assert server.prompts[-1].endswith(prompt)


def test_each_fit_counts_the_rows_and_the_template_of_that_moment(smol_files, tmp_path):
    model = shutil.copytree(smol_files, tmp_path / "model")
    dataset = tmp_path / "chats.jsonl"
    chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Good day"}]

    def counted(rows):
        dataset.write_text((json.dumps({"messages": chat}) + "\n") * rows)
        return api.fit(model, gpu="5090", dataset=dataset).dataset

    assert counted(5)["rows"] == 5
    before = counted(50)
    assert before["rows"] == 50
    (model / "chat_template.jinja").write_text(
        "{% for message in messages %}{{ message.content }}{% endfor %}"
    )
    assert counted(50)["tokens"] < before["tokens"]


def test_the_api_loads_no_command():
    script = (
        "import sys, gratbench.api; print([m for m in sys.modules if 'gratbench.cli' in m or m == 'mlflow'])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [("repeats=1", "must be a list"), (["profile=cpu", "repeats=0"], "repeats=0: must be from 1")],
)
def test_run_refuses_bad_input_before_it_writes(cli, tmp_path, overrides, message):
    with pytest.raises(api.BadInput, match=message):
        api.run(overrides)
    assert not list(tmp_path.iterdir())


def test_the_frame_has_the_environment_and_pivots_on_a_list(tmp_path):
    before, after = (
        save(
            tmp_path / driver,
            loop(1, facts={"driver": driver}),
            loop(1, "engine.args=[-a,b]", tpot=[20], facts={"driver": driver}),
        )
        for driver in ("580", "595")
    )
    table = api.frame(before, after)
    pivoted = table.pivot(index="env.driver", columns="engine.args", values="mean_tpot_ms")
    assert pivoted.round().to_dict("index") == {
        driver: {(): 10, ("-a", "b"): 20} for driver in ("580", "595")
    }
    assert table["point_id"].nunique() == table["variant_id"].nunique() == 2
    assert "env.packages.gratbench" in table
    assert not any("unknown" in column for column in table)
