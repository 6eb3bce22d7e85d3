"""The prediction in a vLLM serving Record, and in its views."""

from dataclasses import replace

import pytest
from fake_nvml import FakeCard, fake_nvml
from sweeps import loop

from gratbench import api
from gratbench.stages.prediction_text import remark_on

LOAD = {"input_len": 200, "output_len": 16, "concurrency": 2}
STEADY = ["serving.requests=null", "serving.duration_s=1"]


@pytest.fixture
def on_card(gratbench_here, engine, monkeypatch):
    """Runs one point on a stand-in vLLM, and on a stand-in card."""
    monkeypatch.setattr("gratbench.runner.device.require_torch_on_card", lambda _: None)
    monkeypatch.setattr("gratbench.engines.vllm.compiler_fault", lambda *_: None)
    keys = [f"serving.{key}={value}" for key, value in LOAD.items()]

    def run(*overrides, cards=1):
        with fake_nvml(*(FakeCard(uuid=f"GPU-predicted-{number}") for number in range(cards))):
            return gratbench_here(*engine, "profile=gpu", *keys, "serving.requests=2", *overrides)

    return run


@pytest.mark.timed
def test_a_record_on_a_card_has_what_advise_predicts_for_its_requests(on_card):
    run = on_card("report.html=true", *STEADY)
    predicted, sent = (
        run.record["details"]["prediction"],
        {"input_len": round(run.values["mean_input_len_expected"])},
    )
    advice = api.advise(run.record["config"]["model"]["id"], gpu="5090", precision="bf16", **LOAD | sent)
    for figure in ("mean_ttft_ms", "mean_tpot_ms", "output_throughput"):
        assert predicted[figure] == vars(getattr(advice.candidates[0], figure))
    assert not any("predicted" in name for name in run.values)
    assert "\n    predicted " in run.out
    assert "Measured against predicted" in (run.folder / "report.html").read_text()


@pytest.mark.parametrize(
    ("args", "why"),
    [("-sc.method ngram", "speculative"), ("--cpu-offload-gb 4", "offload")],
)
def test_there_is_no_prediction_where_the_simulation_is_not_true(on_card, args, why):
    run = on_card(f"engine.args='{args}'")
    assert why in run.record["details"]["prediction"]["unknown"]


def test_a_record_on_two_cards_has_the_prediction_of_its_layout(on_card):
    prediction = on_card("engine.tensor_parallel=2", cards=2).record["details"]["prediction"]
    assert "PCIe without P2P" in prediction["basis"]
    assert "tensor parallelism" in str(prediction["doubts"])


def test_a_record_s_prediction_takes_the_batch_limit_from_an_abbreviated_flag(on_card):
    def throughput(*overrides):
        return on_card(*overrides).record["details"]["prediction"]["output_throughput"]["value"]

    assert throughput("engine.args=[--max-num-seq,1]") < 0.8 * throughput()


def test_only_a_point_that_is_slower_than_its_range_gets_a_remark():
    def remark(tpot, **details):
        ranges = {"mean_tpot_ms": {"low": 8, "high": 12}, "output_throughput": {"low": 80, "high": 120}}
        return remark_on(replace(loop(tpot=tpot), details={"prediction": ranges} | details))

    assert remark(5) is remark(11) is remark(20, prediction=None) is None
    assert "Throughput is 50.0 tok/s, against 80.0-120. TPOT is 20.0 ms, against 8.00-12.0." in remark(20)
    assert remark(10, prediction={"unknown": "why"}) == "There is no prediction: why."
