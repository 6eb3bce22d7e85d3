"""The Python API, and its page in the docs."""

import json
import re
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
    assert table["serving.rate"].max() == float("inf") and table["status"][2] == "invalid"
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
