"""Sends a load through the client, and completes its rows.

A *counted* load sends a fixed list of requests once, which is a pass. A *steady* load is held on until it has
been judged. The client runs in a worker process, and hands back its rows in files.
"""

import contextlib
import math
import resource
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from http import HTTPStatus
from itertools import accumulate
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from gratbench.activity import doing
from gratbench.config.serving import MOST_AT_ONCE, ServingConfig
from gratbench.errors import JobFailed
from gratbench.files import scratch_folder
from gratbench.load.budget import TokenBudget, asked_tokens
from gratbench.load.client_size import USUAL_TOKENS_PER_S, Traffic, processes_for
from gratbench.load.dialect import Dialect, Fields, merged
from gratbench.load.history import Histories
from gratbench.load.pace import lacks_tokens
from gratbench.load.prompt import Prompt, counted, with_history
from gratbench.load.refusals import after_refusal, was_refused
from gratbench.load.replica import Replica
from gratbench.load.row import Row
from gratbench.load.script import Templates
from gratbench.load.settling import Finding
from gratbench.load.timetable import Timetable
from gratbench.models.tokenizer import Tokenizer
from gratbench.processes.worker import Progress, call_worker
from gratbench.redact import redact_refusal

_ROUTES = {"chat": "/v1/chat/completions", "completions": "/v1/completions"}
# The files that the client writes.
_ROWS = "rows"
_GAPS = "gaps"
_LONGEST_ERROR_DETAIL = 400
# These statuses say that a request went to the wrong URL.
_WRONG_URL = (*range(300, 400), HTTPStatus.NOT_FOUND, HTTPStatus.METHOD_NOT_ALLOWED)
SPARE_FILES = 64  # the files that a process has open beside its connections
_ENOUGH_FILES = 2**20


class ServerSilent(Exception):
    """None of a replica's requests has had a token for a whole time-out."""

    def __init__(self, replica: Replica) -> None:
        self.replica = replica


class ReplicaFailing(Exception):
    """One of several replicas fails every request. The message is that of its last failure."""

    def __init__(self, replica: Replica, detail: str) -> None:
        super().__init__(detail)
        self.replica = replica


@dataclass(frozen=True)
class Pass:
    """A counted load that has ended."""

    started: float
    rows: list[Row]
    gaps_ms: NDArray[np.float32]  # between the chunks of successful requests
    # The times for which the client did not look at its streams. These are not the pauses between turns.
    pauses_s: list[float]
    unsent: int = 0  # turns whose conversation had failed
    processes: int = 1  # how many sent it; `pauses_s` has the pauses of all

    @property
    def succeeded(self) -> list[Row]:
        return [row for row in self.rows if row.error is None]

    @property
    def conversational(self) -> bool:
        return bool(self.unsent) or any(row.turn > 1 for row in self.rows)

    @property
    def window(self) -> tuple[float, float]:
        """Returns the start, and the end of the last successful request.

        Failed requests are left out so that waiting for a stalled request does not lower the throughput.
        """
        rows = self.succeeded or self.rows
        return self.started, max(row.ended_s or self.started for row in rows)


class SentRequest(NamedTuple):
    row: Row
    gaps_ms: NDArray[np.float32]  # between its chunks
    later_turns: int  # how many more turns the request's conversation had planned


@dataclass(frozen=True)
class Held:
    """A steady load that has ended. `requests` can be iterated only once."""

    started: float
    finding: Finding
    gave_up: bool  # the load ended early, as the server only failed
    pauses_s: list[float]
    processes: int
    gap_count: int
    requests: Iterator[SentRequest]


@dataclass
class Sender:
    replicas: Sequence[Replica]
    served_model: str
    dialect: Dialect
    serving: ServingConfig
    tokenizer: Tokenizer
    log: Path
    thinking: bool | None = None  # None leaves it to the chat template
    keep_answers: bool = False
    ends_on_silence: bool = False  # if False, each remaining request waits out its own time-out
    extra_body: Fields = field(default_factory=dict)  # the user's own fields, which win over ours
    stream_tokens_per_s: float = USUAL_TOKENS_PER_S  # decides how many processes a load needs

    @cached_property
    def budget(self) -> TokenBudget:
        return TokenBudget(self.serving.max_total_tokens)

    def send(
        self,
        prompts: Sequence[Prompt],
        offsets: list[float],
        progress: Progress,
        shared: bool = False,
        only: Replica | None = None,
    ) -> Pass:
        """Sends a counted load. `offsets` has each conversation's arrival.

        Conversations may find each other's prefixes in the cache only if `shared` is set. The load is spread
        over the replicas, unless `only` names one.
        """
        prompts = self.budget.affordable(prompts)
        if not prompts:
            raise JobFailed(self.budget.checks[0].detail)
        pass_salt = secrets.token_hex(8)
        # The number of each prompt's conversation. It rises at every first turn.
        conversations = list(accumulate(1 if prompt.turn == 1 else 0 for prompt in prompts))
        reuse = shared or any(prompt.turn > 1 for prompt in prompts)
        # Without a salt of its own, a request would find even the chat template in the cache.
        salts = [pass_salt if shared else f"{pass_salt}-{number}" for number in conversations]

        offsets = offsets[: conversations[-1]]
        traffic = Traffic.of_counted(
            offsets, [prompt.output_len for prompt in prompts], self.serving.concurrency
        )
        processes = self._processes(traffic)

        def report(share: float) -> None:
            activity.what = f"{round(share * len(prompts)):,} of {len(prompts):,} requests"
            progress(share)

        with doing("") as activity, scratch_folder() as scratch:
            request = {
                "bodies": [
                    self._body(prompt, salt, reuse) for prompt, salt in zip(prompts, salts, strict=True)
                ],
                "pauses_s": [prompt.pause_s if prompt.turn > 1 else None for prompt in prompts],
                "offsets": offsets,
            }
            reply = self._call_client(request, [only] if only else self.replicas, processes, scratch, report)
            rows = msgspec.json.decode((scratch / _ROWS).read_bytes(), type=list[tuple[int, Row]])
            gaps_ms = np.fromfile(scratch / _GAPS, np.float32)
        for index, row in rows:
            row.conversation = conversations[index]
            row.turn = prompts[index].turn
            if only:
                row.replica = self.replicas.index(only) + 1
        sent_rows = [row for _, row in rows]
        sent_prompts = [prompts[index] for index, _ in rows]
        for row, prompt in zip(sent_rows, self._as_sent(sent_prompts, sent_rows), strict=True):
            self._complete(row, prompt)
        asked = asked_tokens(prompts)
        self.budget.spent += sum(asked[index] for index, row in rows if not was_refused(row))
        unsent = len(prompts) - len(sent_rows)
        return Pass(reply["started"], sent_rows, gaps_ms, reply["pauses_s"], unsent, processes)

    @contextlib.contextmanager
    def hold(
        self, templates: Templates, timetable: Timetable, attainment: float | None, progress: Progress
    ) -> Iterator[Held]:
        """Sends a steady load until it is judged.

        If `attainment` is given, the load also ends once the latency limits are clearly missed.
        """
        prompts = templates.prompts
        guard = templates.guard
        reuse = guard.shared or any(prompt.turn > 1 for prompt in prompts)
        if templates.script.longest_conversation_tokens > self.budget.left:
            self.budget.ran_out = True
            raise JobFailed(self.budget.checks[0].detail)
        salt = f"{secrets.token_hex(8)}-{guard.salt_mark}"
        request = {
            "bodies": [self._body(prompt, salt, reuse) for prompt in prompts],
            "script": vars(templates.script),
            "timetable": asdict(timetable),
            "guard": vars(guard),
            "limits": self.serving.slo.limits,
            "max_settle_s": self.serving.max_settle_s,
            "attainment": attainment,
            "most_tokens": self.budget.left,
        }
        processes = self._processes(self._steady_traffic(templates, timetable))
        with scratch_folder() as scratch:
            with doing("holding the load"):
                reply = self._call_client(request, self.replicas, processes, scratch, progress)
            if reply["ran_out"]:
                self.budget.ran_out = True
            yield Held(
                started=reply["started"],
                finding=Finding(**reply["finding"]),
                gave_up=reply["gave_up"],
                pauses_s=reply["pauses_s"],
                processes=processes,
                gap_count=(scratch / _GAPS).stat().st_size // np.float32().itemsize,
                requests=self._held_requests(templates, scratch),
            )

    def _steady_traffic(self, templates: Templates, timetable: Timetable) -> Traffic:
        script = templates.script
        replies = [script.max_tokens[turn] for opening in script.order for turn in script.turns(opening)]
        turns = len(replies) / len(script.order)
        requests_per_s = timetable.rate * turns if timetable.window_arrivals else math.inf
        return Traffic(self.serving.concurrency or MOST_AT_ONCE, requests_per_s, fmean(replies))

    def _processes(self, traffic: Traffic) -> int:
        wanted = self.serving.client_processes or processes_for(traffic, self.stream_tokens_per_s)
        return min(wanted, traffic.streams)

    def _call_client(
        self,
        load: dict[str, Any],
        replicas: Sequence[Replica],
        processes: int,
        scratch: Path,
        progress: Progress,
    ) -> dict[str, Any]:
        request = load | {
            "targets": [asdict(replica.target) for replica in replicas],
            "route": _ROUTES[self.serving.api],
            "concurrency": self.serving.concurrency,
            "options": {
                "timeout_s": self.serving.timeout_s,
                "reuse": self.dialect.keeps_alive,
                "keep_answers": self.keep_answers,
            },
            "processes": processes,
            "ends_on_silence": self.ends_on_silence,
            "rows_file": str(scratch / _ROWS),
            "gaps_file": str(scratch / _GAPS),
        }
        reply = call_worker("load", request, self.log, progress=progress)
        if number := reply.get("silent_replica"):
            raise ServerSilent(replicas[number - 1])
        if number := reply.get("failing_replica"):
            raise ReplicaFailing(replicas[number - 1], _storable(reply["error_detail"] or ""))
        return reply

    def _held_requests(self, templates: Templates, scratch: Path) -> Iterator[SentRequest]:
        """Yields the requests of a steady load from the client's files, with their rows completed."""
        decoder = msgspec.json.Decoder(tuple[int, Row])
        histories = Histories(templates, self.tokenizer)
        with (scratch / _ROWS).open("rb") as lines, (scratch / _GAPS).open("rb") as gaps:
            for template, row in map(decoder.decode, lines):
                gap_count = 0 if row.error else max(0, row.chunks - 1)
                gaps_ms = np.frombuffer(gaps.read(gap_count * np.float32().itemsize), np.float32)
                later_turns = len(templates.script.turns(template)) - 1
                prompt = templates.prompts[template]
                self.budget.spent += templates.script.asked_tokens[template] - row.cut_tokens
                # Without the whole request, our counts would cover only this turn's text, so they are left
                # unknown.
                if whole := histories.as_sent(prompt, row, goes_on=later_turns > 0):
                    self._complete(row, whole)
                else:
                    self._complete(row, prompt)
                    row.input_tokens_asked = None
                    row.input_tokens_expected = None
                yield SentRequest(row, gaps_ms, later_turns)

    def added_fields(self, output_len: int, reuse: bool) -> dict[str, Any]:
        """Returns what each request carries beyond the standard API, with a stand-in for its salt."""
        return self._engine_fields(output_len, "<random>", reuse)

    def follow_refusal(self, sent: Pass) -> bool:
        """Changes the dialect if the server refused the whole pass. Returns whether to send that again."""
        if any(row.http_status == HTTPStatus.OK for row in sent.rows):
            return False
        extensions = self.added_fields(self.serving.output_len, reuse=False)
        dialect = after_refusal(self.dialect, sent.rows, extensions)
        if dialect:
            self.dialect = dialect
        return dialect is not None

    def _body(self, prompt: Prompt, salt: str, reuse: bool) -> dict[str, Any]:
        serving = self.serving
        body: dict[str, Any] = {"model": self.served_model}
        if serving.api == "chat":
            body["messages"] = prompt.messages
            if prompt.tools:
                body["tools"] = prompt.tools
        else:
            body["prompt"] = prompt.text
        body |= {self.dialect.limit_field: prompt.output_len, "stream": True}
        body |= self.dialect.accepted({"temperature": 0, "stream_options": {"include_usage": True}})
        # A temperature that the user chose is sent even to a server that refuses it.
        temperature = serving.temperature if prompt.temperature is None else prompt.temperature
        if temperature is not None:
            body["temperature"] = temperature
        body |= self._engine_fields(prompt.output_len, salt, reuse)
        return merged(body, self.extra_body)

    def _engine_fields(self, output_len: int, salt: str, reuse: bool) -> dict[str, Any]:
        serving = self.serving
        fields = dict(self.dialect.draft_fields)
        if self.thinking is not None and serving.api == "chat":
            fields |= self.dialect.thinking_fields(self.thinking)
        if serving.ignore_eos:
            fields |= self.dialect.length_fields(output_len)
        if serving.cache_guard != "none":
            fields |= self.dialect.cache_fields(salt, reuse)
        return self.dialect.accepted(fields)

    def _as_sent(self, prompts: list[Prompt], rows: list[Row]) -> list[Prompt]:
        """Returns the prompts as the server got them: a later turn with its conversation's history."""
        if all(prompt.turn == 1 for prompt in prompts):
            return prompts
        replies = [row.answer or "" for row in rows]
        return counted(with_history(prompts, replies), self.tokenizer, "chat")

    def _complete(self, row: Row, prompt: Prompt) -> None:
        """Adds to a row what the client cannot know: what was asked, and our tokenizer's counts."""
        row.id = prompt.id
        row.input_tokens_asked = prompt.tokens
        row.input_tokens_expected = prompt.request_tokens
        row.input_words = prompt.words
        if row.output_tokens_asked is None:  # a steady load chooses it for each request
            row.output_tokens_asked = prompt.output_len
        if row.text is not None:
            (row.output_tokens,) = self.tokenizer.count([row.text])
            row.counted_by = "tokenizer"
            row.text = None
        # The engines that we know stream all reasoning, and leave out only special tokens. So only an unknown
        # server is checked for tokens that it did not stream.
        if row.streamed_text is not None and not self.dialect.certain:
            (streamed_tokens,) = self.tokenizer.count([row.streamed_text])
            row.unstreamed_tokens = None if lacks_tokens(row, streamed_tokens) else 0
        row.streamed_text = None
        if row.http_status in _WRONG_URL:
            url = self.replicas[row.replica - 1].target.url_of(_ROUTES[self.serving.api])
            row.error_detail = f"{url} answered {row.error_detail}"
        if row.error_detail:
            row.error_detail = _storable(row.error_detail)


def _storable(error_detail: str) -> str:
    """Returns what a server said as one short line, without secrets."""
    return " ".join(redact_refusal(error_detail).split())[:_LONGEST_ERROR_DETAIL]


def raise_open_file_limit() -> int:
    """Raises the limit on open files as far as it goes, and returns it. Child processes inherit it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _ENOUGH_FILES if hard == resource.RLIM_INFINITY else min(hard, _ENOUGH_FILES)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    raised, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return raised
