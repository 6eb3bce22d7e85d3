"""Traces in their published forms, and their replay."""

import json
import math
from pathlib import Path

import pytest

from gratbench.config.serving import ServingConfig
from gratbench.errors import BadInput
from gratbench.load.replay import Replay, check_trace
from gratbench.models.tokenizer import load_tokenizer

BAILIAN = Path(__file__).with_name("blocks-of-16.jsonl")
AZURE = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
BURSTGPT = "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n"


def mooncake(*rows):
    names = ("timestamp", "input_length", "output_length", "hash_ids")
    return "\n".join(json.dumps(dict(zip(names, row, strict=False))) for row in rows)


@pytest.fixture
def replay(smol_files, tmp_path):
    def of(text, name="trace.csv", **keys):
        (tmp_path / name).write_text(text)
        return Replay(ServingConfig(trace=str(tmp_path / name), **keys), load_tokenizer(smol_files), 0)

    return of


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", mooncake((1000, 30, 5), (3000, 40, 6))),
        (
            "a.csv",
            AZURE + "2023-11-16 23:59:59.9799600,30,5\n2023-11-17 00:00:01.9799600,40,6",
        ),
        (
            "a.csv",
            AZURE + "2024-05-10 00:00:00+00:00,30,5\n2024-05-10 02:00:02.000000+02:00,40,6",
        ),
        (
            "a.csv",
            BURSTGPT + "5,A,30,5,35,x\n7,B,40,6,46,x",
        ),
        ("a.csv", "\ufeffMonday's load;;\r\nTime;Input len;Output len\r\n2.5;40.0;6\r\n;;\r\n0.5;30;5\r\n"),
        ("a.tsv", "time_ms\tinput_tokens\toutput_tokens\n0\t30\t5\n2000\t40\t6"),
        ("a.csv", "timestamp,input,output\n1700000000000,30,5\n1700000002000,40,6"),
        ("a.csv", "timestamp,input,output\n1700000000000000,30,5\n1700000002000000,40,6"),
        ("a.jsonl", mooncake((1700000000 * 10**9, 30, 5), (1700000002 * 10**9, 40, 6))),
    ],
)
def test_every_form_gives_the_same_arrivals(replay, name, text):
    load = replay(text, name, trace_speed=4)
    assert load.arrivals(2, load.rate) == pytest.approx([0, 0.5], abs=1e-6)
    assert [(prompt.tokens, prompt.output_len) for prompt in load.repeat(1, 2)] == [(30, 5), (40, 6)]
    assert load.warnings == []
    assert load.identity == replay("time,input,output\n0,30,5\n2,40,6", "b.csv").identity


def seconds_of(load):
    return load.arrivals(load.requests, load.rate)[-1]


def at_times(times, block_len=None):
    """Returns a trace in Mooncake's columns, with prompts of 1,025 tokens."""
    ids = [list(range(math.ceil(1025 / block_len)))] if block_len else []
    return mooncake(*[(time, 1025, 5, *ids) for time in times])


def as_sheet(column, *times):
    return f"{column};input_length;output_length\n" + "".join(f"{time};30;5\n" for time in times)


TEN_MINUTES = range(0, 601, 2)


def test_the_bailian_form_is_in_seconds_with_blocks_of_16(replay, smol_files):
    load = replay(BAILIAN.read_text(), "a.jsonl")
    texts = [prompt.text for prompt in load.repeat(1, 5)]
    assert load.arrivals(5, load.rate) == pytest.approx([0, 0.75, 1.5, 2.25, 3])
    assert load_tokenizer(smol_files).count(texts) == [208, 224, 240, 256, 272]
    assert len({tuple(text.split()[:64]) for text in texts}) == 1
    assert len({tuple(text.split()[64:68]) for text in texts}) == 5
    assert load.warnings == []


@pytest.mark.parametrize("dropped", [{"hash_ids"}, {"chat_id"}, {"hash_ids", "chat_id"}])
def test_the_bailian_form_takes_as_long_without_some_columns(replay, dropped):
    rows = [json.loads(line) for line in BAILIAN.read_text().splitlines()]
    lines = [json.dumps({name: row[name] for name in row if name not in dropped}) for row in rows]
    assert seconds_of(replay("\n".join(lines), "a.jsonl")) == pytest.approx(3)


@pytest.mark.parametrize(
    ("name", "text", "seconds"),
    [
        ("a.jsonl", at_times([0, 105, 274], 512), 0.274),
        ("a.jsonl", at_times([0, 105, 2740], 64), 2.74),
        ("a.jsonl", at_times([n * 120.5 for n in range(101)], 512), 12.05),
        ("a.jsonl", at_times(range(0, 12_001, 4), 512), 12),
        ("a.jsonl", at_times([n / 2 for n in range(1201)], 512), 600),
        ("a.jsonl", at_times([1_700_000_000, 1_700_000_600], 512), 600),
        ("a.jsonl", at_times([1_700_000_000_000, 1_700_000_600_000]), 600),
        ("a.csv", BURSTGPT + "5,A,30,5,35,x\n605,B,40,6,46,x", 600),
        ("a.csv", as_sheet("timestamp", *TEN_MINUTES), 600),
        ("a.csv", as_sheet("Time (ms)", 0, 2500), 2.5),
        ("a.csv", as_sheet("Timestamp [s]", 0, 2500), 2500),
        ("a.csv", as_sheet("timestamp_us", 0, 2500), 0.0025),
        ("a.csv", as_sheet("time", "0", "0,75", "2,500"), 2.5),
        ("a.csv", as_sheet("time", "0.000", "1.500"), 1.5),
        ("a.csv", as_sheet("time", "999,5", "1\xa0002"), 2.5),
        ("a.csv", as_sheet("time", "999.5", "1,002.0"), 2.5),
        ("a.csv", as_sheet("time_ms", "999.000", "1.001.500"), 2.5),
        ("a.csv", as_sheet("time", "11/16/2023 11:59:59 PM", "11/17/2023 12:00:01 AM"), 2),
        ("a.csv", as_sheet("time", "01.02.24 23:59:59", "02.02.24 00:00:01,5"), 2.5),
        ("a.csv", as_sheet("time", "2024/5/10 9:30:00", "2024/5/10 9:31:00"), 60),
        ("a.csv", as_sheet("time", "2024-05-10 9:59:59", "2024-05-10 10:00:01"), 2),
        ("a.csv", as_sheet("time", "23:59:59", "0:00:01"), 2),
        ("a.csv", as_sheet("time", "59:59.5", "00:02.0"), 2.5),
        ("a.csv", AZURE + "45246.75,30,5\n45246.7501157407,40,6", 10),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_trace_takes_its_true_time(replay, name, text, seconds):
    load = replay(text, name, requests=10_000)
    assert seconds_of(load) == pytest.approx(seconds, rel=1e-4)


@pytest.mark.parametrize(
    ("name", "text", "unit", "seconds"),
    [
        ("a.jsonl", at_times(TEN_MINUTES), "s", 600),
        ("a.jsonl", at_times([0, 300, 600]), "s", 600),
        ("a.jsonl", at_times(range(0, 601, 60), 512), "s", 600),
        ("a.jsonl", at_times(TEN_MINUTES, 512), "s", 600),
        ("a.jsonl", at_times(TEN_MINUTES, 16), "s", 600),
        ("a.jsonl", at_times([0, 250.5, 600.25], 512), "s", 600.25),
        ("a.csv", as_sheet("timestamp", 0, 1000, 3000), "ms", 3),
        ("a.csv", as_sheet("arrival_time", 0, 500_000), "us", 0.5),
        ("a.csv", as_sheet("time", 45246.75, 45246.7501), "s", 0.0001),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_an_unclear_unit_is_refused_until_the_key_gives_it(replay, name, text, unit, seconds):
    with pytest.raises(BadInput, match=r"set serving\.trace_unit"):
        replay(text, name)
    assert seconds_of(replay(text, name, trace_unit=unit, requests=10_000)) == pytest.approx(seconds)


@pytest.mark.parametrize("tokens", ["1,396", "1.396", "1\xa0396"])
def test_a_length_may_have_a_mark_for_thousands(replay, tokens):
    assert replay(f"time;input;output\n0;{tokens};5").shapes(1) == [(1396, 5)]


def shared_tokens(load):
    first, second = (prompt.text.split() for prompt in load.repeat(1, 2))
    return next(place for place, word in enumerate(first) if word != second[place])


@pytest.mark.parametrize("block_len", [16, 48, 64, 100, 512, 1024])
@pytest.mark.parametrize("rounded", [math.ceil, math.floor])
def test_the_rows_settle_the_size_of_a_block(replay, block_len, rounded):
    """A row's last, shorter block may have an id or none."""
    rows = []
    for number, tokens in enumerate([3 * block_len, 4 * block_len + 1, 5 * block_len - 1, 200 * block_len]):
        own_ids = [1000 * (number + 1) + place for place in range(rounded(tokens / block_len) - 2)]
        rows.append((1000 * number, tokens, 5, [0, 1, *own_ids]))
    assert shared_tokens(replay(mooncake(*rows), "a.jsonl")) == 2 * block_len


@pytest.mark.parametrize(
    "rows",
    [
        [(0, 96, 5, [0, 1]), (1000, 144, 5, [0, 2, 3])],  # blocks of 48 or of 64
        [(0, 2000, 5, [0]), (1000, 9000, 5, [0])],  # only the start has an id
    ],
)
def test_an_unclear_block_size_is_refused_until_the_key_gives_it(replay, rows):
    with pytest.raises(BadInput, match=r"set serving\.trace_block_len"):
        replay(mooncake(*rows), "a.jsonl")
    assert shared_tokens(replay(mooncake(*rows), "a.jsonl", trace_block_len=48)) == 48


def test_another_block_size_is_other_work(replay):
    text = mooncake((0, 2000, 5, [0]), (1000, 9000, 5, [0]))
    assert len({replay(text, "a.jsonl", trace_block_len=size).identity for size in (16, 64, 512)}) == 3


def test_equal_hash_ids_are_equal_blocks_within_a_repeat(replay, smol_files):
    rows = [(0, 1100, 1, [7, 8, 9]), (1, 600, 1, [7, 8]), (2, 1024, 1, [7, 5]), (3, 700, 1, [7])]
    load = replay(mooncake(*rows), "a.jsonl")
    texts = [prompt.text for prompt in load.repeat(1, 4)]
    assert load_tokenizer(smol_files).count(texts) == [1100, 600, 1024, 700]
    first, second, third, fourth = (text.split() for text in texts)
    assert load.shares
    assert first[:600] == second
    assert first[:512] == third[:512] == fourth[:512]
    assert len({tuple(words[512:515]) for words in (first, third, fourth)}) == 3
    assert load.repeat(2, 4)[0].text.split()[:3] != first[:3]


def test_what_is_left_out_is_counted(replay):
    load = replay("timestamp,input_length,output_length,user\n0,10,5,a\n1,10,0,a\n2,990,5,a\n3,10,5,a")
    load.check_fits(1000, "ours")
    assert load.requests == 2
    assert load.too_long == 1
    assert load.arrivals(2, load.rate) == [0, 3]
    assert load.warnings == [
        "trace.csv: these columns are not used: user",
        "trace.csv: 1 of 4 rows are left out, as they have no input or no output tokens, which marks a "
        "failed request",
        "trace.csv: 1 of 3 rows are not replayed, as they are too long for the context of 1,000 (ours)",
    ]
    with pytest.raises(BadInput, match="0 usable rows: all are too long"):
        load.check_fits(20, "ours")


def test_requests_and_duration_take_the_start(replay):
    text = "time,input,output\n" + "".join(f"{second},9,9\n" for second in range(10))
    assert replay(text, requests=3).requests == 3
    assert replay(text, duration_s=2, trace_speed=3).requests == 7


@pytest.mark.parametrize(
    ("name", "text", "keys", "message"),
    [
        ("a.csv", "when,in,out\n1,2,3", {}, r"no header row has the columns \(time, input_len, output_len\)"),
        ("a.csv", "time;input;output\nnow;2;3", {}, "row 2: time is 'now'; all times must be numbers"),
        ("a.csv", "time,input,output\n1,2,3\n2024-01-01,2,3", {}, "row 3: time is '2024-01-01'"),
        ("a.csv", "time,input,output\n1,1.000,3", {}, "row 2: input is '1.000', not a whole number"),
        ("a.csv", "time,input,output\n1,2,3\n2,,3", {}, "row 3: input is missing"),
        ("a.csv", "time,input,output\n1,2,0", {}, "0 usable rows: all 1 have no input or no output"),
        ("a.jsonl", mooncake((0, 64, 1, [1, 2])), {"trace_block_len": 512}, "row 1: 2 hash_ids are too many"),
        ("a.csv", "time;input;output\n0;2;3\n1,500;2;3", {}, "row 3: .* thousands or decimals"),
        ("a.csv", "time_ms;input;output\n500;2;3\n1.500;2;3", {}, "row 3: .* thousands or decimals"),
        ("a.csv", "time,input,output\n1.7E+12,2,3\n1.7E+12,2,3", {}, "row 2: .* has rounded the times"),
        ("a.csv", AZURE + "11/16/2023 18:15,2,3", {}, "row 2: .* dates with seconds"),
        ("a.csv", AZURE + "1/2/24 9:00:00,2,3\n3/4/24 9:00:00,2,3", {}, "the day or the month may be first"),
        ("a.csv", "time,input,output\n0,2,3\n360000,2,3", {}, "would take 100 hours"),
        ("a.csv", "time,input,output\n0,2,3", {"rate": 4}, "serving.rate cannot be set"),
    ],
)
def test_a_bad_trace_says_why(replay, name, text, keys, message):
    with pytest.raises(BadInput, match=message):
        check_trace(replay(text, name, **keys).serving)


@pytest.mark.parametrize(
    ("file", "unused"), [("trace=a.csv", "output_len=4,8"), ("dataset=a.csv", "input_len=4,8")]
)
def test_a_sweep_over_a_length_that_the_file_gives_runs_once(cli, point, tmp_path, file, unused):
    (tmp_path / "a.csv").write_text("time,input_len,output_len,prompt\n0,30,5,Why?")
    plan = cli(
        "-m", "--plan", "profile=cpu", *point("http://127.0.0.1:9"), f"serving.{file}", f"serving.{unused}"
    )
    assert "Plan: 1 job," in plan.out


@pytest.fixture
def on_trace(gratbench_here, smol_files, tmp_path):
    def run(server, text, *overrides):
        (tmp_path / "trace.jsonl").write_text(text)
        endpoint = ["engine=endpoint", f"engine.url={server.url}", f"model.id={smol_files}"]
        return gratbench_here(
            *endpoint, "serving.trace=trace.jsonl", "serving.warmup=0", "repeats=1", *overrides
        )

    return run


@pytest.mark.timed
def test_a_whole_trace_is_replayed_in_its_times_and_lengths(metronome, on_trace):
    rows = [(40 * number + 20 * (number % 2), 10 + number, 1 + number % 5) for number in range(30)]
    server = metronome("--ttft-ms", 200, "--itl-ms", 20)
    run = on_trace(
        server,
        mooncake(*rows, (50, 9000, 1)),
        "stages=[serving]",
        "serving.trace_speed=2",
        "report.html=true",
    )
    assert sorted((true["prompt_tokens"], true["tokens"]) for true in server.truth()) == [r[1:] for r in rows]
    due_ms = [1000 * (row["due_s"] - run.rows[0]["due_s"]) for row in run.rows]
    assert due_ms == pytest.approx([row[0] / 2 for row in rows], abs=1e-3)
    assert run.values["trace_rows_too_long"] == 1
    assert run.record["config"]["serving"]["requests"] == 31
    over_time = run.record["details"]["over_time"]
    step_s = 2 * over_time["time_s"][0]
    waited_s = sum(row["first_token_s"] - row["due_s"] for row in run.rows)
    assert sum(over_time["arrivals_per_s"]) * step_s == pytest.approx(30, rel=0.01)
    assert sum(over_time["waiting"]) * step_s == pytest.approx(waited_s, rel=0.01)
    page = (run.folder / "report.html").read_text()
    assert all(f'id="{name}-over-time-plot"' in page for name in ("latency", "queue", "arrivals"))


@pytest.mark.timed
def test_the_capacity_experiment_finds_the_highest_speed(metronome, on_trace):
    # Request n waits n × (200 ms − the gap), so the last is within 500 ms down to gaps of 125 ms: speed 2.
    server = metronome("--slots", 1, "--ttft-ms", 200)
    rows = [(250 * number, 8, 1) for number in range(5)]
    keys = ["serving.slo.ttft_ms=500", "capacity.tolerance=0.9", "serving.trace_speed=1.4"]
    values = on_trace(server, mooncake(*rows), "+experiment=capacity", *keys).values
    held = values["sustainable_trace_speed"]
    broke = values["unsustainable_trace_speed"]
    assert held / 1.05 <= 2 < broke * 1.05
    assert broke <= 2 * held
    assert 0 < values["ttft_client_error_ms"] < values["mean_ttft_ms"]
    assert values["sustainable_rate"] == pytest.approx(5 * values["sustainable_trace_speed"])


def test_the_bailian_form_is_sent_over_three_seconds(fake, on_trace):
    rows = on_trace(fake(), BAILIAN.read_text(), "stages=[serving]").rows
    assert rows[-1]["due_s"] - rows[0]["due_s"] == pytest.approx(3)
