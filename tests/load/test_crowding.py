"""The users of a closed loop stay out of step."""

import json
from statistics import fmean

import pytest
from batching import Batcher

from gratbench.load.crowding import Crowding
from gratbench.load.dialect import with_token_limit


def bunching_server():
    """Returns a server on which a request that follows a prefill catches up with it."""
    return Batcher(step_ms=7, stream_ms=0.025, prefill_ms=14, delay_ms=45)


def asked_lengths(run):
    return [row["output_tokens_asked"] for row in run.rows]


def test_users_who_drift_into_step_are_parted_again(simulate):
    parted = simulate(bunching_server(), "serving.concurrency=64")
    bunched = simulate(bunching_server(), "serving.concurrency=64", "serving.ignore_eos=false")
    assert bunched.values["mean_ttft_ms"] > 150
    assert parted.values["mean_ttft_ms"] < 115
    assert parted.values["output_throughput"] == pytest.approx(bunched.values["output_throughput"], rel=0.02)
    assert parted.values["mean_concurrency_sent"] == pytest.approx(64)


def test_longer_windows_find_the_same_first_token_time(simulate):
    short, long = (
        simulate(bunching_server(), "serving.concurrency=64", f"serving.duration_s={seconds}")
        for seconds in (8, 18)
    )
    assert short.values["mean_ttft_ms"] == pytest.approx(long.values["mean_ttft_ms"], rel=0.03)


def test_a_cut_reply_is_recorded_with_the_length_that_the_server_was_asked_for(simulate):
    run = simulate(bunching_server(), "serving.concurrency=64")
    lengths = asked_lengths(run)
    assert lengths == [row["output_tokens"] for row in run.rows]
    assert (min(lengths), max(lengths)) == (96, 128)
    assert run.values["mean_output_len_asked"] == pytest.approx(fmean(lengths))
    assert fmean(lengths) > 0.96 * 128


@pytest.mark.parametrize(
    ("server", "load"),
    [
        (Batcher(prefill_ms=60), ["serving.concurrency=16"]),
        (Batcher(), ["serving.concurrency=512", "serving.output_len=16"]),
        (bunching_server(), ["serving.rate=30"]),
        (bunching_server(), ["serving.concurrency=64", "serving.requests=300", "repeats=1"]),
    ],
    ids=["users apart", "more users than steps", "open loop", "counted"],
)
def test_no_reply_is_cut_without_a_crowd_in_a_steady_loop(simulate, server, load):
    assert len(set(asked_lengths(simulate(server, *load)))) == 1


def test_replies_of_unlike_lengths_are_not_cut(simulate, tmp_path):
    rows = [{"prompt": f"Row {number}", "output_len": 100 + 50 * (number % 2)} for number in range(200)]
    file = tmp_path / "rows.jsonl"
    file.write_text("\n".join(map(json.dumps, rows)))
    run = simulate(bunching_server(), "serving.concurrency=64", f"serving.dataset={file}")
    assert set(asked_lengths(run)) == {100, 150}


def test_a_server_that_answers_all_users_together_still_gets_nearly_the_mean_length():
    crowding = Crowding(users=32)
    lengths = [crowding.reply_tokens(float(wave), 128) for wave in range(200) for _ in range(32)]
    assert 0.96 * 128 < fmean(lengths) < 128


def test_a_lower_limit_also_lowers_the_users_own_minimum():
    body = {"max_completion_tokens": 128, "min_tokens": 128, "seed": 500}
    assert with_token_limit(body, 100) == {"max_completion_tokens": 100, "min_tokens": 100, "seed": 500}
