"""Counts tokens as an engine would. It avoids transformers, which would bring torch with it."""

import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from gratbench.errors import JobFailed, first_line
from gratbench.models.chat_template import ChatTemplate, rendered
from gratbench.models.source import read_settings
from gratbench.record import digest
from gratbench.remembering import remembered

_BATCH = 512  # texts that are encoded at once, which bounds the memory that counting takes
_MOST_REMEMBERED = 200_000  # counts, which take about 20 MB
_SPACE_MARKS = "Ġ▁"  # how byte-level and SentencePiece vocabularies write a leading space


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        import tokenizers

        if not (folder / "tokenizer.json").is_file():
            raise JobFailed(f"{folder} has no tokenizer.json: name a model that has one in model.tokenizer")
        try:
            self._tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        except Exception as error:  # the library raises nothing narrower
            raise JobFailed(f"{folder / 'tokenizer.json'}: {first_line(error)}") from None
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self.template = load_template(folder)
        self.chat_template = self.template.source
        self._counts: dict[int, int] = {}  # by a hash, so that the texts need not be kept

    def count(self, texts: Sequence[str], special_tokens: bool = False) -> list[int]:
        """Returns each text's tokens. It remembers them, as all points of a sweep count the same dataset."""
        if len(self._counts) > _MOST_REMEMBERED:
            self._counts = {}
        counts = self._counts
        # Python hashes a text's bytes in memory, which are the same for "no" and "潮". Their lengths differ.
        keys = [hash((text, len(text), special_tokens)) for text in texts]
        unknown = {key: text for key, text in zip(keys, texts, strict=True) if key not in counts}
        counts.update(zip(unknown, self._count_anew(list(unknown.values()), special_tokens), strict=True))
        return [counts[key] for key in keys]

    def _count_anew(self, texts: Sequence[str], special_tokens: bool) -> list[int]:
        counts = []
        for start in range(0, len(texts), _BATCH):
            batch = texts[start : start + _BATCH]
            encodings = self._tokenizer.encode_batch_fast(batch, add_special_tokens=special_tokens)
            counts += [len(encoding) for encoding in encodings]
        return counts

    def ids(self, texts: list[str], special_tokens: bool) -> list[list[int]]:
        encodings = self._tokenizer.encode_batch_fast(texts, add_special_tokens=special_tokens)
        return [encoding.ids for encoding in encodings]

    def count_requests(self, texts: Sequence[str], api: str) -> list[int]:
        """Returns how many prompt tokens a server counts for each text, when it is sent to this API."""
        if api == "chat" and self.chat_template:
            chats = [self.as_chat([{"role": "user", "content": text}]) for text in texts]
            return self.count(chats)
        return self.count(texts, special_tokens=True)

    def encode(self, text: str, special_tokens: bool = False) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=special_tokens).ids)

    def encode_after(self, start: str, text: str) -> list[int]:
        """Returns the tokens of `text` where it follows `start`.

        Encoded alone, `text` might get a leading space.
        """
        start_tokens = self.encode(start)
        all_tokens = self.encode(start + text)
        if all_tokens[: len(start_tokens)] != start_tokens:  # a token spans the two texts
            return self.encode(text)
        return all_tokens[len(start_tokens) :]

    def decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=False))

    @cached_property
    def identity(self) -> str:
        """Returns a digest that two tokenizers share if every id stands for the same token in both."""
        return digest(self._tokenizer.get_vocab())

    @cached_property
    def words(self) -> list[str]:
        """Returns the words that are one token both at the start of a text and after a space."""
        after_space = [token[1:] for token in self._tokenizer.get_vocab() if token[:1] in _SPACE_MARKS]
        candidates = sorted({word for word in after_space if re.fullmatch("[a-z]{2,12}", word)})
        # Written twice, a word stands once at the start and once after a space. So two tokens mean one in
        # each place.
        counts = self.count([f"{word} {word}" for word in candidates])
        return [word for word, tokens in zip(candidates, counts, strict=True) if tokens == 2]

    def as_chat(
        self, messages: Sequence[dict[str, Any]], tools: list[Any] | None = None, **options: Any
    ) -> str:
        try:
            return rendered(self.template.apply, messages, tools=tools, add_generation_prompt=True, **options)
        except Exception as error:  # a template can raise anything
            raise JobFailed(
                f"the chat template failed ({first_line(error)}): try serving.api=completions"
            ) from None


def load_template(folder: Path) -> ChatTemplate:
    settings: dict[str, Any] = {}
    # Older tokenizers name their special tokens only in the first of these files.
    for name in ("special_tokens_map.json", "tokenizer_config.json"):
        if (folder / name).is_file():
            settings |= read_settings(folder / name)
    return ChatTemplate(folder, settings)


@remembered
def load_tokenizer(folder: Path) -> Tokenizer:
    return Tokenizer(folder)
