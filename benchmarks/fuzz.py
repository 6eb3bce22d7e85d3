"""Feeds damaged input to the stream parser or to the file readers, under a cap on memory.

    python benchmarks/fuzz.py stream|files [--minutes 10] [--seed 0] [--megabytes 1024] [--keep FOLDER]

A stream must give the same row however it is split, and figures that are finite and not negative. A file must
be read, or refused in one line. Neither may take over 5 s. The first input of each other outcome is kept.
"""

import argparse
import copy
import csv
import faulthandler
import io
import json
import math
import os
import resource
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable
from importlib.metadata import distribution
from pathlib import Path
from random import Random
from typing import Any

import msgspec
import numpy as np
import pyarrow.parquet

from gratbench.config.quality import TASKS, QualityConfig
from gratbench.config.training import TrainingConfig
from gratbench.conversations.reader import Conversations
from gratbench.errors import BadInput
from gratbench.load.client import Client
from gratbench.load.exchange import Exchange
from gratbench.load.figures import figures
from gratbench.load.passes import Pass
from gratbench.load.row import Row
from gratbench.load.traces import read_trace
from gratbench.models.chat_template import ChatTemplate
from gratbench.quality.corpus import load_corpus
from gratbench.remembering import forget
from gratbench.training.checks import text_left_out
from gratbench.training.dataset import read_dataset, write_examples
from gratbench.training.dropped import dropped_by_template
from gratbench.training.examples import Example
from gratbench.training.tokens import Encoder, RefusedRow

SLOWEST_S = 5
CAPTURES = Path(__file__).parents[1] / "tests" / "captures"
TRL = Path(str(distribution("trl").locate_file("trl")))
DEEP = "@deep@"  # stands for nesting that json.dumps itself would refuse
ODD_VALUES = [
    *(None, True, 0, -1, 1.5, 2**63, -(2**64), 10**400, 1e308, math.nan, math.inf, DEEP),
    *("", " ", "\0", "\ud83d", "a\nb", "²", "١٢", "1e999", "9" * 5000, "x" * 100_000),
    *("[", "{}", "[{}]", "null", '{"a": "\\ud83d"}', "[" * 900 + "]" * 900, "<think>a</think>b"),
    *("0001-01-01", "9999-12-31T23:59:59-23:59", "31.02.2024", "1.234,5", "user", "assistant", "tool"),
    *([], {}, [[]], [None], [{}], {"": None}, {"a\nb": 1}, {"\ud83d": "\ud83d"}),
]
ODD_BYTES = [
    *(b"\n", b"\r", b"\r\n", b"\n\n", b"\0", b"\xff", b"\xef\xbb\xbf", b"\xe2\x80\xa8"),
    *(b"\\ud83d", b"9" * 5000, b"0\r\n\r\n"),
    *(b"data: ", b"data: [DONE]\n\n", b"event: error\n", b"HTTP/1.1 100 Continue\r\n\r\n"),
    *(bytes([mark]) for mark in b"\"',;|\t:[]{}\\-"),
]

FUNCTION = {"name": "tide", "parameters": {"type": "object", "properties": {"port": {"type": "string"}}}}
CALL = {"id": "1", "type": "function", "function": {"name": "tide", "arguments": '{"port": "Brest"}'}}
ASKED = {"role": "user", "content": "When?"}
SAID = {"role": "assistant", "content": "At six."}
CHATS: list[dict[str, Any]] = [
    {"messages": [{"role": "system", "content": [{"type": "text", "text": "Be brief."}]}, ASKED, SAID]},
    {
        "messages": [
            ASKED,
            {"role": "assistant", "tool_calls": [CALL]},
            {"role": "tool", "content": "6"},
            SAID,
        ],
        "tools": [{"type": "function", "function": FUNCTION}],
    },
    {"conversations": [{"from": "human", "value": "When?"}, {"from": "gpt", "value": "At six."}]},
    {
        "prompt": [ASKED],
        "chosen": [SAID],
        "rejected": [SAID],
        "chat_template_kwargs": {"enable_thinking": False},
    },
    {"prompt": "When?", "completion": "At six.", "system": "Be brief.", "temperature": 0.5, "output_len": 3},
    {"instruction": "Say when.", "input": "Brest", "output": "At six.", "id": 1},
    {"text": "High water is at six."},
]
PROMPTS: list[dict[str, Any]] = [
    {"session_id": "a", "turns": [{"text": "When?", "delay": 10, "output_length": 3}, "And then?"]},
    {"texts": [{"name": "a", "contents": ["When?"]}, "Where?"], "type": "single_turn"},
    {"prefix_0": "Be brief.", "prompt_0": "When?", "prompt_1": "And then?", "output_tokens_count_0": 3},
]
TRACES: list[dict[str, Any]] = [
    {"timestamp": 10, "input_length": 600, "output_length": 3, "hash_ids": [1, 2]},
    {"TIMESTAMP": "2024-05-10 09:30:00.2500000", "ContextTokens": 9, "GeneratedTokens": 3},
    {"time": 0.5, "input_len": 9, "output_len": 3},
]
CORPORA: list[dict[str, Any]] = [
    {"prompt": "When?", "expected": "six"},
    {"prompt": "Bill?", "expected": {"date": "2024-05-10", "amount": 9.5, "category": "food"}},
    {"prompt": "Bill?", "date": "10 May 2024", "amount": "1.234,50 EUR"},
    {"question": "When?", "choices": ["five", "six"], "answer": "B"},
    {"messages": [ASKED], "expected": 6},
]


def changed(value: Any, draw: Random, others: list[Any]) -> Any:
    """Returns the value with one part of it replaced, removed, repeated or taken from elsewhere."""
    if isinstance(value, dict | list) and value and draw.random() < 0.85:
        value = copy.copy(value)
        key: Any = draw.choice(list(value)) if isinstance(value, dict) else draw.randrange(len(value))
        if draw.random() < 0.8:
            value[key] = changed(value[key], draw, others)
        elif draw.random() < 0.5:
            del value[key]
        elif isinstance(value, list):
            value.insert(key, draw.choice(value))
        else:
            value |= draw.choice(others)
        return value
    return draw.choice([json.dumps(value), [value], *draw.choices(ODD_VALUES, k=6)])


def damaged(data: bytes, draw: Random) -> bytes:
    for _ in range(draw.choice([0, 0, 1, 1, 2, 8])):
        start = draw.randrange(len(data) + 1)
        end = start + draw.choice([0, 1, 1, 4, 40, len(data)])
        same_size = draw.randbytes(min(end - start, 4))
        put = draw.choice([b"", same_size, same_size, data[start:end] * 2, draw.choice(ODD_BYTES)])
        data = data[:start] + put + data[end:]
    return data


def spelt(value: Any, draw: Random) -> str:
    depth = draw.choice([30, 400, 900, 100_000])
    return json.dumps(value).replace(f'"{DEEP}"', "[" * depth + "]" * depth)


STREAMS = [
    [json.loads(line[6:]) for line in path.read_text("utf-8").splitlines() if line.startswith("data: {")]
    for path in sorted(CAPTURES.glob("*/*.sse"))
]
EVENTS = [
    {"choices": [{"delta": {"tool_calls": [CALL]}}]},
    {"choices": [{"delta": {"reasoning_content": "Hm"}}]},
    {"usage": {"completion_tokens": 3, "prompt_tokens": 9, "prompt_tokens_details": {"cached_tokens": 4}}},
    {"error": {"message": "No."}},
]


def try_stream(draw: Random, stem: Path) -> str:
    events = draw.choice(STREAMS)
    events = [*events[:2], *draw.choices(EVENTS[:3], k=draw.randrange(2)), *events[-2:]]
    for at in draw.choices(range(len(events)), k=draw.randrange(4)):
        events[at] = changed(events[at], draw, EVENTS)
    body = "".join(f"data: {spelt(event, draw)}\n\n" for event in events).encode() + b"data: [DONE]\n\n"
    body = damaged(body.replace(b"\n", draw.choice([b"\n", b"\n", b"\r\n", b"\r"])), draw)
    chunks = b"".join(b"%x\r\n%s\r\n" % (len(piece), piece) for piece in pieces(body, draw) if piece)
    status = draw.choice([*[200] * 20, 101, 204, 302, 500])
    framings = [
        b"Transfer-Encoding: chunked\r\n\r\n%s0\r\n\r\n" % chunks,
        b"Content-Length: %d\r\n\r\n%s" % (len(body), body),
        b"\r\n" + body,
    ]
    wire = b"HTTP/1.1 %d OK\r\n" % status + draw.choice(framings)
    intact = draw.random() < 0.8
    if not intact:
        wire = damaged(wire, draw)
    stem.write_bytes(wire)
    whole = received([wire])
    split = received(pieces(wire, draw))
    if intact and whole.http_status == 200:
        names = ("error", "chunks", "input_tokens", "output_tokens", "text", "finish_reason")
        differing = [name for name in names if getattr(whole, name) != getattr(split, name)]
        assert not differing, f"{differing} depend on how the stream is split"
    return split.error or "read"


def pieces(data: bytes, draw: Random) -> list[bytes]:
    cuts = sorted(draw.choices(range(len(data) + 1), k=draw.choice([0, 3, 60])))
    return [data[start:end] for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True) if end > start]


def received(reads: list[bytes]) -> Row:
    exchange = Exchange(b"", 64, Row(sent_s=1.0))
    for second, data in enumerate([*reads, b""], 2):
        exchange.row.ended_s = float(second)
        if not Client._feed(exchange, data, float(second)):
            break
    gaps = np.array(exchange.settle(), np.float32)
    row = msgspec.json.decode(msgspec.json.encode(exchange.row), type=Row)  # as it leaves the worker
    for name, value in figures(Pass(1.0, [row], gaps, []), {}).items():
        assert not isinstance(value, int | float) or 0 <= value < 1e12, f"{name} is out of range"
    return row


def read_prompts(path: Path, draw: Random) -> object:
    conversations = Conversations(path)
    return [conversations.warnings, [conversation.transcript() for conversation in conversations]]


def read_arrivals(path: Path, draw: Random) -> object:
    trace = read_trace(path)
    assert math.isfinite(trace.arrivals[-1].time_s - trace.arrivals[0].time_s), "an endless trace"
    return trace.warnings


TEMPLATES = [
    ChatTemplate(
        Path(os.devnull), {"chat_template": (TRL / "chat_templates" / f"{name}.jinja").read_text("utf-8")}
    )
    for name in ("qwen3_6", "gemma4", "deepseekv3", "llama3_1", "phi3")
]


def read_examples(path: Path, draw: Random) -> object:
    """Reads a training dataset as far as the text that the worker would tokenize."""
    examples = read_dataset(TrainingConfig(dataset=str(path))).examples
    write_examples(path.with_name("examples"), examples)
    sent = [Example(**json.loads(line)) for line in path.with_name("examples").read_bytes().splitlines()]
    template = draw.choice(TEMPLATES).apply
    try:
        dropped = dropped_by_template(template, examples.items) if examples.is_chat else []
        encoder = Encoder(lambda texts, _: [list(text.encode()[:9]) for text in texts], template, "<end>")
        return [text_left_out(examples), dropped, list(encoder.tokenize(sent, True))]
    except RefusedRow as refusal:
        raise BadInput(str(refusal)) from None


def read_corpus(path: Path, draw: Random) -> object:
    corpus = load_corpus(QualityConfig(str(path), draw.choice([None, None, None, *TASKS])), 0)
    return [
        corpus.identity,
        corpus.lengths,
        corpus.warnings,
        [document.prompt for document in corpus.documents],
    ]


READERS: list[tuple[Callable[[Path, Random], object], list[dict[str, Any]]]] = [
    (read_prompts, CHATS + PROMPTS),
    (read_arrivals, TRACES),
    (read_examples, CHATS),
    (read_corpus, CORPORA),
]


def saved(rows: list[Any], suffix: str, draw: Random) -> bytes:
    """Returns the rows as a file with this suffix would hold them."""
    if suffix == ".parquet":
        file = io.BytesIO()
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file, compression="none")
        return file.getvalue()
    if suffix in (".csv", ".tsv"):
        text = io.StringIO()
        table = csv.writer(text, delimiter=draw.choice(",;\t|"))
        table.writerow(rows[0])
        for row in rows:
            table.writerow([cell if isinstance(cell, str) else spelt(cell, draw) for cell in row.values()])
        return text.getvalue().encode()
    if suffix == ".json":
        return spelt(rows, draw).encode()
    return "\n".join(spelt(row, draw) for row in rows).encode()


def try_file(draw: Random, stem: Path) -> str:
    read, forms = draw.choice(READERS)
    form = draw.choice(forms)
    rows = [form | ({"id": n} if read is read_corpus else {}) for n in range(draw.choice([1, 2, 5]))]
    for at in draw.choices(range(len(rows)), k=draw.randrange(4)):
        rows[at] = changed(rows[at], draw, forms)
    path = stem.with_suffix(draw.choice([".jsonl", ".jsonl", ".json", ".csv", ".tsv", ".parquet", ".txt"]))
    try:
        data = saved(rows, path.suffix, draw)
    except (pyarrow.ArrowException, ValueError, TypeError, AttributeError, OverflowError, csv.Error):
        path = stem.with_suffix(".jsonl")  # the other format cannot hold these rows
        data = saved(rows, path.suffix, draw)
    path.write_bytes(damaged(data, draw))
    try:
        json.dumps(read(path, draw), ensure_ascii=False, default=str).encode()  # a tokenizer needs real text
    except BadInput as refusal:
        assert "\n" not in str(refusal), "a refusal that is not one short line"
        assert len(str(refusal)) < 1000, "a refusal that is not one short line"
        return f"{read.__name__} refused"
    return f"{read.__name__} read"


def too_slow(*_: object) -> None:
    raise AssertionError(f"over {SLOWEST_S} s")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("target", choices=["stream", "files"])
    parser.add_argument("--minutes", type=float, default=10, help="of CPU time")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--megabytes", type=int, default=1024)
    parser.add_argument("--keep", type=Path, default=Path("results/fuzz"))
    args = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_DATA, (args.megabytes * 2**20,) * 2)
    pyarrow.set_memory_pool(pyarrow.system_memory_pool())  # its own reserves more than the cap
    faulthandler.enable()
    signal.signal(signal.SIGPROF, too_slow)
    attempt = try_stream if args.target == "stream" else try_file
    outcomes = Counter[str]()
    faults = Counter[str]()
    began = time.process_time()
    minutes_told = 0
    with tempfile.TemporaryDirectory() as scratch:
        while (spent := time.process_time() - began) < 60 * args.minutes:
            number = outcomes.total() + faults.total()
            if spent // 60 > minutes_told:
                minutes_told += 1
                print(f"{minutes_told} min: {number:,} inputs, {len(faults)} faults", flush=True)
            signal.setitimer(signal.ITIMER_PROF, SLOWEST_S)
            try:
                outcome = attempt(Random(f"{args.seed} {number}"), Path(scratch, f"input-{number}"))
                outcomes[outcome] += 1
            except Exception as error:
                frames = traceback.extract_tb(error.__traceback__)
                where = [frame for frame in frames if "site-packages" not in frame.filename][-1]
                fault = f"{type(error).__name__} in {Path(where.filename).name}:{where.lineno}"
                faults[fault] += 1
                if faults[fault] == 1:
                    args.keep.mkdir(parents=True, exist_ok=True)
                    for file in Path(scratch).glob("input-*"):
                        (args.keep / file.name).write_bytes(file.read_bytes())
                    print(f"input-{number}: {fault}: {str(error)[:150]!a}", flush=True)
            signal.setitimer(signal.ITIMER_PROF, 0)
            for file in Path(scratch).iterdir():
                file.unlink()
            forget()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"{outcomes.total() + faults.total():,} inputs in {spent:.0f} s of CPU time; peak {peak:.0f} MiB")
    print(json.dumps({"outcomes": dict(sorted(outcomes.items())), "faults": faults}, indent=2))
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
