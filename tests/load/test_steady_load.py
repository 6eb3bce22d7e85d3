"""Steady points at the defaults, against a batching server on a simulated clock."""

import csv
import json
from collections import Counter
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest
from batching import Batcher

from gratbench import api
from gratbench.load.checks import jittered_percentiles

FEW_LONG_REPLIES = Path(__file__).with_name("few-long-replies.jsonl")


def no_queue(ttft_ms=50, **more):
    """Returns a server that sends a first token after about `ttft_ms`, and one more every 10 ms."""
    return Batcher(delay_ms=ttft_ms - 15, **more)


def wide():
    """Returns a server that completes at most 74.8 replies of 128 tokens a second."""
    return Batcher(step_ms=5, stream_ms=0.1)


def rows_file(folder, count):
    path = folder / "rows.jsonl"
    path.write_text("\n".join(json.dumps({"prompt": f"Row number {number}"}) for number in range(count)))
    return path


def load_of(run):
    return run.record["details"]["load"]


def test_long_replies_at_a_slow_rate_give_the_whole_throughput(simulate):
    run = simulate(no_queue(), "serving.rate=1", "serving.output_len=1024")
    assert load_of(run) == "steady"
    assert run.values["output_throughput"] == pytest.approx(1024, rel=0.01)


def test_a_batch_that_builds_up_slowly_is_waited_for(simulate):
    run = simulate(wide(), "serving.rate=7", "serving.output_len=1024")
    assert run.values["mean_tpot_ms"] == pytest.approx(wide().settled_step_ms(7, 1024), rel=0.03)


def test_each_window_has_rate_times_duration_arrivals_and_the_same_in_every_run(simulate):
    def gaps(run):
        due = sorted(row["due_s"] for row in run.rows if row["repeat"] == 3)
        return np.diff(due).tolist()

    quick = simulate(no_queue(), "serving.rate=4")
    slow = simulate(Batcher(step_ms=100), "serving.rate=4")
    assert Counter(row["repeat"] for row in quick.rows) == dict.fromkeys(range(1, 6), 32)
    assert slow.values["settling_s"] > quick.values["settling_s"]
    assert gaps(slow) == pytest.approx(gaps(quick))


def test_requests_that_only_keep_the_load_on_are_no_failures(simulate):
    run = simulate(no_queue(), "serving.concurrency=8")
    others = [json.loads(line) for line in next(run.folder.glob("*/other-requests.jsonl")).open()]
    assert sum(row["cancelled"] for row in others) == 8
    assert run.values["failed"] == 0
    assert not any(row["cancelled"] for row in run.rows)


def test_a_slower_first_token_on_an_idle_server_has_regressed(simulate, cli):
    load = ["serving.rate=1", "serving.output_len=1024"]
    before, same, slower = (simulate(no_queue(ms), *load) for ms in (50, 50, 500))
    assert cli("compare", same.folder, "--baseline", before.folder, "--strict").code == 0
    assert api.compare(api.load(slower.folder), before.folder).verdict == "regressed"


def test_a_loop_on_a_file_is_as_full_as_on_synthetic_prompts(simulate, tmp_path):
    run = simulate(no_queue(), "serving.concurrency=64", f"serving.dataset={rows_file(tmp_path, 2000)}")
    assert run.values["output_throughput"] == pytest.approx(64 * 128 / 1.32, rel=0.01)
    assert len({row["id"] for row in run.rows}) > 1900


def test_a_loop_stays_full_whatever_the_lengths(simulate):
    run = simulate(no_queue(), "serving.concurrency=16", f"serving.dataset={FEW_LONG_REPLIES}")
    mean_tokens = (90 * 40 + 6 * 800) / 96
    latency_s = 0.05 + 0.01 * (mean_tokens - 1)
    assert run.values["mean_concurrency_sent"] == pytest.approx(16)
    assert run.values["output_throughput"] == pytest.approx(16 * mean_tokens / latency_s, rel=0.02)


def test_the_users_of_a_loop_are_out_of_step(simulate):
    run = simulate(Batcher(prefill_ms=60), "serving.concurrency=16")
    assert run.values["p90_ttft_ms"] == pytest.approx(10 + 70)  # the step in progress, and its own


def test_users_are_out_of_step_in_their_turns_too(simulate):
    run = simulate(no_queue(), "serving.concurrency=20", "serving.turns=5", "serving.think_ms=2000")
    conversation_s = 5 * 1.32 + 4 * 2
    start = min(row["due_s"] for row in run.rows)
    in_a_moment = Counter(row["turn"] for row in run.rows if row["due_s"] < start + conversation_s / 5)
    assert max(in_a_moment.values()) <= 7
    assert len(in_a_moment) == 5
    assert run.values["request_throughput"] == pytest.approx(20 * 5 / conversation_s, rel=0.03)


def test_a_slight_overload_fails_limits_that_its_first_requests_meet(simulate):
    server = Batcher(slots=62)
    assert server.capacity(128) == pytest.approx(48.5, abs=0.1)
    run = simulate(server, "serving.rate=52", "serving.slo.ttft_ms=1000", "serving.slo.attainment=0.99")
    assert load_of(run) == "overloaded"
    assert run.code == 1
    assert run.values["slo_attainment"] is None


@pytest.mark.parametrize("repeats", [1, 5])
def test_an_overload_ends_early_with_its_throughput(simulate, repeats):
    run = simulate(Batcher(slots=4), "serving.rate=5", f"repeats={repeats}")
    assert load_of(run) == "overloaded"
    assert run.code == 0
    assert run.values["output_throughput"] == pytest.approx(400, rel=0.01)
    assert run.seconds < 48


def test_only_the_latencies_that_were_still_rising_are_null(simulate):
    metrics = simulate(Batcher(slots=4), "serving.rate=5").record["metrics"]
    assert metrics["mean_tpot_ms"]["value"] == pytest.approx(10)
    assert metrics["p99_ttft_ms"]["value"] is None
    assert metrics["mean_ttft_ms"]["repeats"] == [None] * 5
    assert "TTFT had reached" in metrics["mean_ttft_ms"]["reason"]
    assert "and was growing by" in metrics["mean_ttft_ms"]["reason"]


def test_an_overload_that_hides_in_the_batch_is_found(simulate):
    run = simulate(wide(), "serving.rate=90")
    assert load_of(run) == "overloaded"
    assert run.values["mean_ttft_ms"] is None
    assert run.values["mean_tpot_ms"] is None


def test_an_overload_of_our_own_slots_misses_the_limit(simulate):
    run = simulate(no_queue(), "serving.rate=20", "serving.concurrency=2", "serving.slo.ttft_ms=500")
    assert load_of(run) == "overloaded"
    assert run.code == 1
    assert run.values["mean_slot_wait_ms"] is None


def test_the_wait_for_a_slot_counts_against_the_limits_of_a_counted_point(simulate):
    load = ["serving.rate=20", "serving.concurrency=2", "serving.requests=20", "serving.slo.ttft_ms=500"]
    assert simulate(no_queue(), *load).values["slo_attainment"] == pytest.approx(2 / 20)


def test_a_load_that_neither_settles_nor_overloads_has_no_latencies(simulate):
    run = simulate(wide(), "serving.rate=9", "serving.output_len=1024", "serving.max_settle_s=20")
    assert load_of(run) == "unsettled"
    assert [name for name in ("mean_ttft_ms", "p99_itl_ms", "mean_e2el_ms") if run.values[name]] == []
    assert "Lower the load, or raise serving.max_settle_s" in " ".join(run.out.split())


@pytest.mark.parametrize("size", ["serving.duration_s=8", "serving.requests=128"])
def test_percentiles_are_over_the_requests_of_all_repeats(simulate, size):
    run = simulate(no_queue(stall=(25, 28)), "serving.rate=16", size)
    ttfts = [1000 * (row["first_token_s"] - row["sent_s"]) for row in run.rows]
    p99 = run.record["metrics"]["p99_ttft_ms"]
    assert len(ttfts) == 640
    assert p99["value"] == pytest.approx(np.percentile(ttfts, 99))
    assert p99["value"] > 2 * fmean(p99["repeats"])
    assert run.values["p95_ttft_ms"] == pytest.approx(np.percentile(ttfts, 95))


def test_itl_percentiles_that_show_the_client_s_pauses_are_null():
    hidden = jittered_percentiles([0.1] * 7, seconds=10, gap_ms=10)
    assert list(hidden) == ["p95_itl_ms", "p99_itl_ms"]


def test_a_typed_duration_is_honoured_with_a_small_file(simulate, tmp_path):
    file = f"serving.dataset={rows_file(tmp_path, 10)}"
    run = simulate(no_queue(), "serving.rate=2", file, "serving.duration_s=1800", "repeats=1")
    assert run.values["duration_s"] == pytest.approx(1800)
    assert run.values["completed"] == 3600


def test_replies_that_outlast_a_window_still_give_latencies(simulate):
    run = simulate(no_queue(), "serving.concurrency=1", "serving.output_len=2048")
    assert None in run.record["metrics"]["mean_tpot_ms"]["repeats"]
    assert run.values["mean_tpot_ms"] == pytest.approx(10)
    assert run.values["output_throughput"] == pytest.approx(100, rel=0.01)


def test_one_user_s_request_rate_counts_parts_of_replies(simulate):
    run = simulate(no_queue(), "serving.concurrency=1", "serving.output_len=6000")
    assert run.values["request_throughput"] == pytest.approx(1 / 60.04, rel=0.01)


@pytest.mark.parametrize("stall", [(16, 24), (16, 26), (10, 20), (12, 23.9)])
def test_a_stall_is_no_overload(simulate, stall):
    assert load_of(simulate(no_queue(stall=stall), "serving.rate=8")) == "steady"


def test_an_overload_s_requests_agree_with_its_tokens(simulate):
    values = simulate(wide(), "serving.rate=14", "serving.output_len=1024").values
    assert values["request_throughput"] == pytest.approx(values["output_throughput"] / 1024)


def test_an_overload_of_conversations_is_measured_after_the_first_have_ended(simulate):
    load = ["serving.rate=5", "serving.concurrency=20", "serving.turns=3", "serving.think_ms=10000"]
    run = simulate(no_queue(), *load, "serving.output_len=40")
    assert load_of(run) == "overloaded"
    assert run.values["output_throughput"] == pytest.approx(20 * 3 * 40 / (3 * 0.44 + 2 * 10), rel=0.2)


@pytest.mark.parametrize("rate", [0.125, 0.25, 1, 10])
def test_a_slow_rate_has_the_mean_reply_of_the_file(simulate, rate):
    run = simulate(no_queue(), f"serving.rate={rate}", f"serving.dataset={FEW_LONG_REPLIES}")
    assert run.values["output_throughput"] == pytest.approx(rate * 87.5, rel=0.04)


def test_a_server_that_only_fails_is_given_up(simulate):
    run = simulate(no_queue(outage=(5, 1e9)), "serving.rate=10", "serving.duration_s=600")
    assert run.record["status"] == "invalid"
    assert run.code == 1
    assert run.seconds < 15


@pytest.mark.parametrize(
    ("server", "load", "grew"),
    [
        (Batcher(slots=4), ["serving.rate=5", "serving.requests=40"], True),
        (wide(), ["serving.rate=100", "serving.requests=1600"], True),
        (no_queue(), ["serving.rate=1", "serving.requests=8", "serving.output_len=1024"], False),
        (wide(), ["serving.rate=30", "serving.requests=240"], False),
    ],
)
def test_a_counted_point_is_labelled_and_says_if_its_backlog_grew(simulate, server, load, grew):
    run = simulate(server, *load)
    assert run.record["details"]["backlog_grew"] is grew
    assert ("(counted, backlog grew)" if grew else "(counted)") in run.out


def test_every_view_says_that_a_point_is_overloaded_and_none_leads_with_it(simulate, cli, store_here):
    from mlflow import MlflowClient

    run = simulate(Batcher(slots=4), "-m", "serving.rate=1,5", "report.html=true", mlflow=True)
    assert "rate=5 (overloaded)" in run.out
    report = (run.folder / "report.html").read_text()
    assert "rate=5 is overloaded" in report
    assert "Output throughput at rate=1" in report
    assert "Output throughput at rate=5" not in report
    card = cli("report", run.folder, "--card").out
    assert "Not carried: rate=5 (overloaded)" in card.replace("\\", "")
    assert "at rate=5" not in card
    cli("export", run.folder, "--csv", run.folder / "table.csv")
    exported = csv.DictReader((run.folder / "table.csv").read_text("utf-8-sig").splitlines())
    assert [row["load"] for row in exported] == ["steady", "overloaded"]
    client = MlflowClient(f"sqlite:///{store_here}")
    experiments = [experiment.experiment_id for experiment in client.search_experiments()]
    (logged,) = client.search_runs(experiments, "tags.load = 'overloaded'")
    assert "overloaded" in logged.info.run_name


def test_a_point_that_was_steady_and_is_now_overloaded_has_regressed(simulate):
    before, after = (simulate(Batcher(slots=slots), "serving.rate=5") for slots in (16, 4))
    assert api.compare(api.load(after.folder), before.folder).verdict == "regressed"


def test_a_point_that_no_longer_settles_and_is_far_slower_has_regressed(simulate):
    load = ["serving.rate=9", "serving.output_len=1024", "serving.max_settle_s=20"]
    before, after = (simulate(server, *load) for server in (Batcher(step_ms=5), wide()))
    assert load_of(after) == "unsettled"
    assert api.compare(api.load(after.folder), before.folder).verdict == "regressed"


@pytest.mark.parametrize("seed", range(6))
def test_a_counted_pass_that_ends_on_a_burst_has_no_growing_backlog(simulate, seed):
    half_busy = ["serving.rate=0.3", "serving.requests=50", "serving.output_len=32", "repeats=1"]
    run = simulate(Batcher(step_ms=60, stream_ms=40, slots=4), *half_busy, f"seed={seed}")
    assert not run.record["details"]["backlog_grew"]


def test_a_capacity_that_has_fallen_to_nothing_has_regressed(simulate):
    before, after = (simulate(Batcher(slots=4, step_ms=ms), "+experiment=capacity") for ms in (10, 120))
    assert api.compare(api.load(after.folder), before.folder).verdict == "regressed"


def test_an_overloaded_baseline_gates_only_throughput(simulate):
    before, after = (simulate(Batcher(slots=4, step_ms=ms), "serving.rate=5") for ms in (10, 12))
    gated = api.compare(api.load(after.folder), before.folder).gated
    assert [(change.metric, change.verdict) for _, change in gated] == [("output_throughput", "regressed")]


@pytest.mark.parametrize("load", ["serving.concurrency=4", "serving.rate=30", "serving.requests=20"])
def test_shorter_replies_make_a_comparison_inconclusive(simulate, cli, load):
    before, after = (simulate(Batcher(stream_ms=0.1, stops_after=tokens), load) for tokens in (128, 16))
    run = cli("compare", after.folder, "--baseline", before.folder, "--strict")
    assert run.code == 1
    assert "Verdict: inconclusive" in run.out
    assert "the replies had 16 tokens on average, and 128 in the baseline" in run.out


def test_a_run_that_meets_a_counted_pin_does_the_same_work_and_advises_pinning_again(simulate, cli):
    counted = simulate(no_queue(), "serving.rate=4", "serving.requests=32")
    assert cli("pin", counted.folder).code == 0
    run = simulate(no_queue(), "serving.rate=4")
    assert load_of(run) == "counted"
    assert run.values["completed"] == 5 * 32
    assert run.code == 0
    assert "run with baseline=null and pin again" in " ".join((run.out + run.err).split())


def test_the_capacity_of_a_wide_batch_is_not_overstated(simulate):
    run = simulate(wide(), "+experiment=capacity")
    assert 0.9 * 74.5 < run.values["sustainable_rate"] <= 74.5
    assert run.record["config"]["serving"]["arrival"] == "poisson"


def erlang_c(slots, erlangs):
    """Returns the share of Poisson arrivals that find every slot taken."""
    blocked = 1
    for slot in range(1, slots + 1):
        blocked = erlangs * blocked / (slot + erlangs * blocked)
    return blocked / (1 - erlangs / slots * (1 - blocked))


@pytest.mark.parametrize("slots", [4, 8, 16])
@pytest.mark.parametrize("attainment", [0.9, 0.99])
def test_a_slow_server_with_few_slots_has_room_for_chance_bursts(simulate, slots, attainment):
    # A reply takes 6.4 s, and a request that has to wait for a slot nearly always misses the limit.
    keys = ["serving.slo.ttft_ms=450", f"serving.slo.attainment={attainment}", "serving.output_len=32"]
    run = simulate(Batcher(step_ms=200, slots=slots), "+experiment=capacity", *keys)
    erlangs = 6.4 * run.values["sustainable_rate"]
    assert erlang_c(slots, erlangs) < 1 - attainment
    assert erlang_c(slots, 1.5 * erlangs) > 1 - attainment


def test_a_limit_that_two_close_prompts_break_still_allows_a_rate(simulate):
    # A request misses the limit if it comes within about 0.4 s of another, which 1% do at 0.025 a second.
    keys = ["serving.slo.ttft_ms=600", "serving.output_len=1024"]
    run = simulate(Batcher(prefill_ms=480), "+experiment=capacity", *keys)
    assert run.values["sustainable_rate"] == pytest.approx(0.025, rel=0.15)


@pytest.mark.parametrize(("server", "warned"), [(Batcher(slots=4), True), (wide(), False)])
def test_a_capacity_that_few_requests_decided_says_how_to_check_it(simulate, server, warned):
    run = simulate(server, "+experiment=capacity")
    assert ("a long run checks it" in run.warnings) is warned
    assert "sustainable if 99% of the requests meet ttft_ms=1000 and tpot_ms=100." in run.out


def test_a_probe_that_met_a_short_outage_is_tried_again(simulate):
    undisturbed = simulate(Batcher(slots=26), "+experiment=capacity")
    run = simulate(Batcher(slots=26, outage=(25, 26.5)), "+experiment=capacity")
    assert run.values["sustainable_rate"] == pytest.approx(undisturbed.values["sustainable_rate"])
    assert "so that probe was tried again" in run.warnings


def test_a_lasting_outage_makes_the_search_invalid(simulate):
    run = simulate(Batcher(slots=26, outage=(40, 1e9)), "+experiment=capacity")
    assert run.record["status"] == "invalid"
    assert "the server stopped answering" in run.record["reason"]


def test_the_search_holds_only_the_limits_that_the_user_gave(simulate):
    run = simulate(Batcher(step_ms=120, slots=64), "+experiment=capacity", "serving.slo.ttft_ms=1500")
    assert run.record["config"]["serving"]["slo"]["tpot_ms"] is None
    assert run.values["sustainable_rate"] > 2


def test_the_search_ends_at_once_if_a_lone_request_misses_the_limits(simulate):
    run = simulate(Batcher(step_ms=120), "+experiment=capacity")
    assert run.values["sustainable_rate"] is None
    assert "even a request that came alone missed it" in run.warnings
    assert run.seconds < 60


def test_the_search_takes_the_user_s_attainment(simulate):
    limits = ["+experiment=capacity", "serving.slo.ttft_ms=100"]
    strict = simulate(Batcher(slots=16), *limits)
    lenient = simulate(Batcher(slots=16), *limits, "serving.slo.attainment=0.6")
    assert lenient.record["config"]["capacity"]["attainment"] == 0.6
    assert lenient.values["sustainable_rate"] > 1.1 * strict.values["sustainable_rate"]
