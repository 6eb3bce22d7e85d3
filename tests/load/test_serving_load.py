"""The load that is sent and the figures that come back, against a server of known timing."""

import contextlib
import json
import math
import signal
import statistics
import subprocess
import time
from itertools import pairwise
from pathlib import Path

import psutil
import pytest

from gratbench.engines.endpoint import Endpoint
from gratbench.load.capacity import search
from gratbench.load.metrics_page import parse_page
from gratbench.load.schedule import arrivals


@pytest.mark.timed
def test_every_request_lies_between_the_server_s_own_times(metronome, serve_here):
    server = metronome("--ttft-ms", 200, "--itl-ms", 20, "--tokens-per-chunk", 3)
    run = serve_here(
        server, "serving.concurrency=2", "serving.requests=6", "serving.output_len=10", "repeats=2"
    )
    truth = {row["id"]: row for row in server.truth()}
    assert len(run.rows) == len(truth) == 12
    for row in run.rows:
        true = truth[int(row["response_id"].rpartition("-")[2])]
        assert row["sent_s"] <= true["arrival_ns"] / 1e9
        assert true["arrival_ns"] < true["first_token_ns"]
        assert true["first_token_ns"] / 1e9 <= row["first_token_s"]
        assert true["last_token_ns"] / 1e9 <= row["last_token_s"]
        assert row["last_token_s"] <= row["ended_s"]
    values = run.values
    assert values["completed"] == 12
    assert values["total_output_tokens"] == 120
    assert values["peak_concurrency_sent"] == 2
    decode_ms = statistics.fmean(1000 * (row["last_token_s"] - row["first_token_s"]) for row in run.rows)
    assert values["mean_tpot_ms"] == pytest.approx(decode_ms / 9)
    assert values["mean_itl_ms"] == pytest.approx(decode_ms / 3, rel=1e-4)
    metrics = run.record["metrics"]
    assert metrics["output_throughput"]["repeats"] == pytest.approx(
        [60 / s for s in metrics["duration_s"]["repeats"]]
    )
    assert run.record["config"]["serving"]["rate"] == "inf"


@pytest.mark.timed
def test_the_open_loop_never_waits_for_replies(metronome, serve_here):
    run = serve_here(
        metronome("--ttft-ms", 1500), "serving.rate=20", "serving.requests=8", "serving.api=completions"
    )
    assert run.values["peak_concurrency_sent"] == 8
    assert run.values["mean_slot_wait_ms"] == 0


@pytest.mark.timed
def test_under_a_cap_the_wait_for_a_slot_is_reported_apart(metronome, serve_here):
    run = serve_here(metronome("--ttft-ms", 300), "serving.rate=50", "serving.concurrency=1")
    assert run.values["peak_concurrency_sent"] == 1
    assert run.rows[-1]["slot_wait_ms"] > 800
    assert "for one of serving.concurrency=1 slots" in run.warnings


@pytest.mark.timed
def test_goodput_counts_the_requests_within_every_limit(metronome, serve_here):
    server = metronome("--ttft-ms", 600, "--itl-ms", 10, "--slots", 2)  # the second pair waits for the first
    run = serve_here(server, "serving.slo.ttft_ms=1100", "serving.slo.tpot_ms=500")
    assert run.values["slo_attainment"] == 0.5
    assert run.values["request_goodput"] == pytest.approx(run.values["request_throughput"] / 2)


@pytest.mark.timed
def test_a_starved_client_is_invalid_and_not_a_slow_server(metronome, command, point, monkeypatch):
    monkeypatch.setenv("STRICT_CLIENT_CHECK", "1")
    argv, folder = command(*point(metronome().url), "serving.concurrency=8", "serving.requests=48")
    with subprocess.Popen(argv, cwd=folder.parent, stdout=subprocess.PIPE, text=True) as sweep:
        while sweep.poll() is None:
            with contextlib.suppress(psutil.Error, IndexError):
                client = psutil.Process(sweep.pid).children()[0].children()[0]
                client.send_signal(signal.SIGSTOP)
                time.sleep(0.08)
                client.send_signal(signal.SIGCONT)
            time.sleep(0.02)
    record = json.loads(next(folder.glob("*/result.json")).read_text())
    assert sweep.returncode == 1
    assert record["status"] == "invalid"
    assert "give it a free CPU core" in record["reason"]


def test_a_low_soft_limit_on_open_files_is_raised(metronome, serve):
    run = serve(metronome("--ttft-ms", 500), "serving.requests=200", prefix=["prlimit", "--nofile=64:1024"])
    assert run.values["completed"] == 200
    assert run.values["failed"] == 0


@pytest.mark.timed
def test_a_low_hard_limit_is_refused_or_fails_the_job(metronome, serve):
    server = metronome("--ttft-ms", 2000)
    limit = ["prlimit", "--nofile=100:100"]
    refused = serve(server, "serving.requests=200", prefix=limit)
    assert refused.code == 2
    assert "ulimit -n" in refused.err
    ran_out = serve(server, "serving.requests=200", "serving.rate=400", prefix=limit)
    assert ran_out.record["status"] == "failed"
    assert "ulimit -n" in ran_out.record["reason"]


@pytest.mark.parametrize(("kind", "variation"), [("constant", 0), ("poisson", 1), ("bursty", 2)])
def test_arrivals_keep_the_rate_and_have_their_kind_s_variation(kind, variation):
    times = arrivals(20_000, 50, kind, 0.25, seed=1)
    gaps = [later - earlier for earlier, later in pairwise(times)]
    assert times[-1] == pytest.approx(400)
    assert statistics.stdev(gaps) * 50 == pytest.approx(variation, abs=0.06)
    assert times == arrivals(20_000, 50, kind, 0.25, seed=1)


@pytest.mark.parametrize("limit", [0.4, 3.0, 77.0])
def test_the_search_brackets_a_limit(limit):
    bracket = search(lambda rate: rate <= limit, first=2, lowest=0.1, highest=1000, tolerance=0.03)
    assert bracket.held <= limit < bracket.broke
    assert bracket.broke <= 1.03 * bracket.held


def test_the_search_leaves_an_end_open_that_it_did_not_find():
    assert search(lambda rate: True, 2, 0.1, 100, 0.03).broke is None
    assert search(lambda rate: False, 2, 0.1, 100, 0.03).held is None


@pytest.mark.timed
def test_the_capacity_experiment_brackets_the_metronome_s_slots(metronome, gratbench_here, smol_files):
    server = metronome("--slots", 4, "--ttft-ms", 100, "--itl-ms", 10)  # 4 / 0.13 s
    endpoint = [
        "engine=endpoint",
        f"engine.url={server.url}",
        f"model.id={smol_files}",
        "serving.output_len=4",
    ]
    quick = ["capacity.probe_s=1", "capacity.tolerance=0.5", "serving.max_settle_s=3"]
    run = gratbench_here("+experiment=capacity", *endpoint, *quick)
    assert run.values["sustainable_rate"] < 1.05 * 4 / 0.13
    assert run.values["unsustainable_rate"] > 4 / 0.13
    assert {probe["holds"] for probe in run.record["details"]["probes"]} == {True, False}


def test_real_metrics_pages():
    captures = Path(__file__).parents[1] / "captures"
    vllm = parse_page((captures / "vllm/metrics.txt").read_text(), Endpoint.metric_names)
    assert vllm["input"] == 229
    assert vllm["output"] == 186
    assert vllm["finished"] == 8
    assert vllm["waiting"] == 0
    assert math.isclose(vllm["prefill_s"], 1.0977613, rel_tol=1e-6)
    llamacpp = parse_page((captures / "llamacpp/metrics.txt").read_text(), Endpoint.metric_names)
    assert llamacpp["output"] == 204
    assert llamacpp["decode_s"] == 3.965
    assert "kv_share" not in llamacpp


@pytest.mark.timed
def test_the_server_s_side_is_the_growth_of_its_counters(fake, serve_here):
    def page():
        done = len(server.bodies)
        series = {
            "generation_tokens_total": 1000 + 20 * done,
            "request_queue_time_seconds_count": 50 + done,
            "request_queue_time_seconds_sum": 9 + 0.25 * done,
            "num_requests_running": 3,
            "kv_cache_usage_perc": 0.25,
        }
        lines = [f'vllm:{name}{{model_name="a b"}} {value}' for name, value in series.items()]
        return "\n".join([*lines, f'vllm:cache_config_info{{kv_cache_memory_bytes="{2**31}"}} 1.0'])

    models = json.dumps({"data": [{"id": "fake", "owned_by": "vllm"}]})
    server = fake(pages={"/metrics": page, "/v1/models": models})
    values = serve_here(server, "serving.output_len=20", "serving.warmup=1").values
    assert values["server_output_tokens"] == 80
    assert values["server_queue_ms"] == 250
    assert values["peak_running"] == 3
    assert values["peak_kv_used_gib"] == 0.5
    assert values["preemptions"] is None
