"""The users of a closed loop stay out of step."""

import json
from dataclasses import replace
from statistics import fmean
from unittest import mock

import pytest
from batching import Batcher

from gratbench import api
from gratbench.crowding import Crowding, Reply
from gratbench.load.dialect import with_token_limit
from gratbench.load.endless import EndlessLoad, Script
from gratbench.load.row import Row, meets
from gratbench.load.stagger import Stagger
from gratbench.load.timetable import Timetable

BUNCHED_TTFT_MS = 150  # of 64 users on `bunching_server` whose crowds are not parted
PARTED_TTFT_MS = 115
WAVES_TTFT_MS = 780  # of the same users if they all begin together


def bunching_server():
    """Returns a server on which a request that follows a prefill catches up with it."""
    return Batcher(step_ms=7, stream_ms=0.025, prefill_ms=14, delay_ms=45)


def without_cuts():
    return mock.patch.object(Crowding, "tokens_to_cut", return_value=0)


def file_of(folder, lengths):
    rows = [{"prompt": f"Row {number}", "output_len": length} for number, length in enumerate(lengths)]
    file = folder / "rows.jsonl"
    file.write_text("\n".join(map(json.dumps, rows)))
    return f"serving.dataset={file}"


def test_users_who_drift_into_step_are_parted_again(simulate):
    parted = simulate(bunching_server(), "serving.concurrency=64")
    with without_cuts():
        bunched = simulate(bunching_server(), "serving.concurrency=64")
    assert bunched.values["mean_ttft_ms"] > BUNCHED_TTFT_MS
    assert parted.values["mean_ttft_ms"] < PARTED_TTFT_MS
    assert parted.values["output_throughput"] == pytest.approx(bunched.values["output_throughput"], rel=0.02)
    assert parted.values["mean_concurrency_sent"] == pytest.approx(64)


def test_longer_windows_find_the_same_first_token_time(simulate):
    short, long = (
        simulate(bunching_server(), "serving.concurrency=64", f"serving.duration_s={seconds}")
        for seconds in (8, 18)
    )
    assert short.values["mean_ttft_ms"] == pytest.approx(long.values["mean_ttft_ms"], rel=0.03)


@pytest.mark.parametrize("lengths", [[16] + [128] * 199, [121, 135] * 100], ids=["one odd row", "near"])
def test_crowds_are_parted_where_most_replies_are_nearly_alike(simulate, tmp_path, lengths):
    run = simulate(bunching_server(), "serving.concurrency=64", file_of(tmp_path, lengths))
    assert run.values["mean_ttft_ms"] < PARTED_TTFT_MS


def test_a_cut_reply_is_recorded_with_the_length_that_the_server_was_asked_for(simulate):
    run = simulate(bunching_server(), "serving.concurrency=64")
    lengths = [row["output_tokens_asked"] for row in run.rows]
    assert lengths == [row["output_tokens"] for row in run.rows]
    assert lengths == [128 - row["cut_tokens"] for row in run.rows]
    assert (min(lengths), max(lengths)) == (118, 128)
    assert run.values["mean_output_len_asked"] == pytest.approx(fmean(lengths))
    assert run.values["cut_reply_share"] == pytest.approx(fmean(length < 128 for length in lengths))
    assert fmean(lengths) > 0.96 * 128


def test_a_cut_reply_meets_no_limit_that_it_would_miss_at_its_full_length(simulate):
    run = simulate(bunching_server(), "serving.concurrency=64", "serving.slo.e2el_ms=1900")
    assert min(row["last_token_s"] - row["sent_s"] for row in run.rows) < 1.9
    assert run.values["slo_attainment"] == 0


@pytest.mark.parametrize("hidden", [{"held_back": True}, {"unstreamed_tokens": None}], ids=str)
def test_a_cut_reply_that_shows_no_tpot_is_judged_by_its_whole_wait(hidden):
    times = {"sent_s": 0, "first_token_s": 0.9, "last_token_s": 1}
    row = Row(**times, output_tokens=100, output_tokens_asked=100, cut_tokens=10, **hidden)
    assert meets(row, {"e2el_ms": 1101})
    assert not meets(row, {"e2el_ms": 1099})


@pytest.mark.parametrize("faults", [{}, {"outage": (0.5, 2.5)}], ids=["sound", "down at first"])
def test_users_whose_replies_end_alike_and_long_before_their_limit_begin_out_of_step(simulate, faults):
    server = replace(bunching_server(), stops_after=128, **faults)
    run = simulate(server, "serving.concurrency=64", "serving.output_len=1024", "serving.ignore_eos=false")
    assert run.values["mean_ttft_ms"] < WAVES_TTFT_MS / 3
    assert run.values["cut_reply_share"] == 0
    assert {row["output_tokens"] for row in run.rows} == {128}


def test_a_user_is_staggered_again_even_if_it_sends_before_its_reply_is_read():
    stagger = Stagger(users=2)
    for conversation in (1, 2):
        stagger.opened(conversation, 1000)
    stagger.ended(2, now_s=1)
    assert stagger.opened(3, 1000) == 0
    stagger.replied(2, now_s=1, early_tokens=100)
    stagger.replied(1, now_s=2, early_tokens=None)
    stagger.ended(1, now_s=2)
    assert stagger.opened(4, 1000) == 0  # this is the other user's
    stagger.ended(3, now_s=3)
    assert 900 <= stagger.opened(5, 1000) < 1000
    assert stagger.out_of_step_s is None
    stagger.replied(5, now_s=4, early_tokens=None)
    assert stagger.out_of_step_s == 4


def test_a_user_who_fails_for_ever_does_not_keep_the_windows_from_beginning():
    stagger = Stagger(users=2)
    stagger.opened(1, 100)
    stagger.replied(1, now_s=1, early_tokens=None)
    for conversation in range(2, 30):
        stagger.opened(conversation, 100)
        stagger.failed(conversation, now_s=conversation, asked_tokens=50)
        stagger.ended(conversation, now_s=conversation)
    stagger.ended(1, now_s=1)
    assert stagger.out_of_step_s == 10


@pytest.mark.parametrize(
    ("server", "load"),
    [
        (Batcher(prefill_ms=60), ["serving.concurrency=16"]),
        (Batcher(), ["serving.concurrency=512", "serving.output_len=16", "serving.duration_s=0.5"]),
        (Batcher(), ["serving.concurrency=16", "serving.turns=3", "serving.think_ms=2000"]),
        (bunching_server(), ["serving.rate=30"]),
        (bunching_server(), ["serving.concurrency=64", "serving.requests=300", "repeats=1"]),
    ],
    ids=["users apart", "more users than steps", "crowds cost nothing", "open loop", "counted"],
)
def test_no_reply_is_cut_unless_crowds_slow_a_steady_loop(simulate, server, load):
    assert simulate(server, *load).values["cut_reply_share"] == 0


def test_replies_of_unlike_lengths_are_not_cut(simulate, tmp_path):
    run = simulate(bunching_server(), "serving.concurrency=64", file_of(tmp_path, [100, 150] * 100))
    assert run.values["cut_reply_share"] == 0


def reply(sent_s, ttft_s):
    first_s = sent_s + ttft_s
    return Row(sent_s=sent_s, first_token_s=first_s, last_token_s=first_s + 0.5, chunks=128)


def test_a_server_that_answers_all_users_together_still_gets_nearly_the_mean_length():
    crowding = Crowding(users=32)
    cuts = []
    for wave in range(200):
        for user in range(32):
            cuts.append(crowding.tokens_to_cut(wave, 128))
            crowding.replied(Reply(ttft_ms=10 * user, tpot_ms=4, uncut_tokens=128))
    assert 0.05 < fmean(cuts) / 128 < 0.0625


def test_each_replica_is_watched_for_crowds_of_its_own():
    script = Script(max_tokens=[128], pauses_s=[None], order=[0], shortened=[])
    timetable = Timetable(window_s=8, windows=5, window_arrivals=0)
    load = EndlessLoad(script, timetable, 32, script.demand(None, None), limits={}, replicas=8)
    load.schedule.started = 0
    cuts = []
    for request in range(640):
        # Each replica gets its four users at once. All replicas together get them at an even pace.
        replica = request // 4 % 8 + 1
        row = reply(sent_s=request // 4 / 8, ttft_s=0.05 * (request % 4))
        row.replica = replica
        row.due_s = row.sent_s
        index, _ = load.schedule.take()
        load.ordered(index, row)
        load.schedule.finish(index, row.last_token_s)
        load.parsed(index, row)
        cuts.append(row.cut_tokens)
    assert sum(cut > 0 for cut in cuts[320:]) == 320 / 2


def test_a_run_with_cuts_is_not_compared_with_one_from_before_crowds_were_parted(simulate):
    with without_cuts():
        earlier = simulate(bunching_server(), "serving.concurrency=64")
    stored = next(earlier.folder.glob("*/result.json"))
    record = json.loads(stored.read_text())
    del record["metrics"]["cut_reply_share"]
    stored.write_text(json.dumps(record))
    today = simulate(bunching_server(), "serving.concurrency=64")
    assert api.compare(api.load(today.folder), earlier.folder).verdict == "inconclusive"


def test_a_lower_limit_also_lowers_the_users_own_minimum():
    body = {"max_completion_tokens": 128, "min_tokens": 128, "seed": 500}
    assert with_token_limit(body, 100) == {"max_completion_tokens": 100, "min_tokens": 100, "seed": 500}
