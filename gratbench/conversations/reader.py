"""Reads a file of conversations once for all the points that use it, and keeps large files out of memory."""

import random
import tempfile
import weakref
from array import array
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import msgspec

from gratbench.activity import doing
from gratbench.conversations.forms import WANTED, Conversation, conversation_of
from gratbench.conversations.messages import BadCell
from gratbench.errors import BadInput, first_line
from gratbench.paths import cache_dir
from gratbench.remembering import remembered
from gratbench.tables import each_row

_MOST_IN_MEMORY_BYTES = 16 * 2**20
# The most unused columns, and the most reasons for leaving rows out, that are kept. A broken file could have
# a new column or reason in every row.
_MOST_NAMED = 20

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Conversation).decode


class Conversations:
    """Holds a file's conversations.

    The conversations of a large file are kept in a temporary file. That file is in the cache folder, as /tmp
    may be held in memory.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._ends = array("Q", [0])  # each conversation lies between two of these offsets in the store
        # The names of the unused columns. The dict serves as a set that keeps their order.
        self._unused: dict[str, None] = {}
        self._left_out: Counter[str] = Counter()
        try:
            folder = None
            if path.is_file() and path.stat().st_size > _MOST_IN_MEMORY_BYTES:
                cache_dir().mkdir(parents=True, exist_ok=True)
                folder = str(cache_dir())
            self._store = tempfile.SpooledTemporaryFile(  # noqa: SIM115 (closed with this object)
                _MOST_IN_MEMORY_BYTES, dir=folder
            )
            weakref.finalize(self, self._store.close)
            self._read()
        except OSError as error:
            raise BadInput(f"{path}: cannot keep its rows in {cache_dir()} ({first_line(error)})") from None
        if not len(self):
            raise BadInput(f"{path} has 0 usable rows: {self._why_left_out}")

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __iter__(self) -> Iterator[Conversation]:
        return map(self._at, range(len(self)))

    def shuffled(self, seed: int) -> Iterator[Conversation]:
        order = array("I", range(len(self)))
        random.Random(f"sample {seed}").shuffle(order)
        return map(self._at, order)

    @property
    def warnings(self) -> list[str]:
        warnings = []
        if self._unused:
            names = ", ".join(self._unused)
            subject = f"the column {names} is" if len(self._unused) == 1 else f"the columns {names} are"
            warnings.append(f"{self.path.name}: {subject} not used")
        if self._left_out:
            warnings.append(f"{self.path.name}: some rows are left out: {self._why_left_out}")
        return warnings

    @property
    def _why_left_out(self) -> str:
        return "; ".join(f"in {rows:,} of them, {why}" for why, rows in self._left_out.most_common(3))

    def _at(self, index: int) -> Conversation:
        start, end = self._ends[index : index + 2]
        self._store.seek(start)
        return _decode(self._store.read(end - start))

    def _read(self) -> None:
        for row in each_row(self.path, WANTED):
            try:
                conversation, unused = conversation_of(row)
                size = self._store.write(_encode(conversation))
                self._ends.append(self._ends[-1] + size)
            except (BadCell, ValueError, OverflowError, RecursionError) as problem:
                why = str(problem) if isinstance(problem, BadCell) else "it holds what no request can carry"
                # A bad row is an error, except in ShareGPT's form: that data is scraped, and no copy is
                # clean.
                if "conversations" not in row.cells:
                    raise BadInput(f"{self.path}, row {row.line}: {why}") from None
                if why in self._left_out or len(self._left_out) < _MOST_NAMED:
                    self._left_out[why] += 1
                continue
            if unused and len(self._unused) < _MOST_NAMED:
                self._unused |= dict.fromkeys(name[:40] for name in unused[:_MOST_NAMED])


@remembered
def read_conversations(path: Path) -> Conversations:
    """Returns the file's conversations. Raises BadInput, which names the file and the row."""
    with doing(f"reading {path.name}"):
        return Conversations(path)
