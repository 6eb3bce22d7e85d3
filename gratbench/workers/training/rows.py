"""Examples as token ids: cut to length, packed if asked, and chosen for the steps of a run."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc
from datasets import Dataset, Features, List, Value, concatenate_datasets
from jinja2 import TemplateError
from trl import pack_dataset

from gratbench.config.training import FULL_ROWS, TrainingConfig
from gratbench.errors import JobFailed, first_line

IGNORED = -100  # the label of a token that carries no loss
SHORT_LENGTHS = (30, 300)
_FULL_POOL, _SHORT_POOL = 64, 2000
_ROWS_AT_ONCE = 1000
_FEATURES = Features({"input_ids": List(Value("int32")), "labels": List(Value("int32"))})

Tokenized = tuple[list[int], int]  # the ids, and how many at their start carry no loss


@dataclass(frozen=True)
class Rows:
    in_order: Dataset  # exactly the sequences of the run
    summary: dict[str, int]  # of the whole dataset


def build_rows(
    training: TrainingConfig, examples: dict[str, Any] | None, tokenizer: Any, repeats: int, seed: int
) -> Rows:
    random = np.random.default_rng(seed)
    tokenized = _tokenize(tokenizer, **examples) if examples else _synthetic(training, tokenizer, random)
    sequences, summary = _cut(tokenized, training.seq_len)
    if training.packing:
        sequences = pack_dataset(sequences, training.seq_len, "bfd")
    lengths = pc.list_value_length(sequences.data.column("input_ids")).to_numpy()
    spans = [training.warmup] + repeats * [training.steps]
    order = np.concatenate([spread(lengths, steps * training.sequences_a_step, random) for steps in spans])
    summary |= {
        "tokens": int(lengths.sum()),
        "sequences": len(lengths),
        "planned_tokens": int(lengths[order].sum()),
    }
    return Rows(sequences.select(order).flatten_indices(keep_in_memory=True), summary)


def spread(lengths: np.ndarray, count: int, random: np.random.Generator) -> np.ndarray:
    """One index from each of `count` equal bands of length, shuffled: a few steps then stand for all."""
    by_length = np.lexsort((random.random(len(lengths)), lengths))
    quantiles = (np.arange(count) + random.random(count)) / max(count, 1)
    return random.permutation(by_length[(quantiles * len(lengths)).astype(int)])


def _synthetic(training: TrainingConfig, tokenizer: Any, random: np.random.Generator) -> Iterator[Tokenized]:
    ordinary = np.setdiff1d(np.arange(tokenizer.vocab_size), tokenizer.all_special_ids)
    # Raw bytes and rare tokens can have untrained embeddings, which Unsloth refuses to train on.
    common = ordinary[len(ordinary) // 100 : len(ordinary) // 4 + 1]
    if training.dataset == FULL_ROWS:
        lengths = np.full(_FULL_POOL, training.seq_len)
    else:
        lengths = random.integers(*SHORT_LENGTHS, _SHORT_POOL, endpoint=True)
    return ((random.choice(common, length).tolist(), 0) for length in lengths)


def _tokenize(tokenizer: Any, file: str, completion_only: bool) -> Iterator[Tokenized]:
    with Path(file).open(encoding="utf-8") as lines:
        for chunk in _chunks(map(json.loads, lines)):
            prompts, texts = zip(*(_render(row, tokenizer, completion_only) for row in chunk), strict=True)
            plain = isinstance(chunk[0]["completion"], str)  # a chat template writes its own markers
            prompt_ids, ids = (
                tokenizer(list(part), add_special_tokens=plain, verbose=False)["input_ids"]
                for part in (prompts, texts)
            )
            for start, whole in zip(prompt_ids, ids, strict=True):
                yield whole, _shared_start(start, whole)


def _render(example: dict[str, Any], tokenizer: Any, completion_only: bool) -> tuple[str, str]:
    """The part that carries no loss, and the whole text."""
    prompt, completion = example["prompt"], example["completion"]
    masked = completion_only and bool(prompt)
    if isinstance(completion, str):
        end = tokenizer.eos_token or ""
        return prompt if masked else "", prompt + completion.removesuffix(end) + end
    try:
        render = partial(tokenizer.apply_chat_template, tools=example["tools"], tokenize=False)
        start = render(prompt, add_generation_prompt=True) if masked else ""
        return start, render(prompt + completion)
    except (TemplateError, TypeError, ValueError) as error:
        raise JobFailed(
            f"training.dataset, row {example['row']}: the chat template refuses it ({first_line(error)})"
        ) from None


def _shared_start(prompt: list[int], whole: list[int]) -> int:
    """A token that spans the prompt's end and the completion's start belongs to the completion."""
    differing = (i for i, (ours, theirs) in enumerate(zip(prompt, whole, strict=False)) if ours != theirs)
    return next(differing, len(prompt))


def _cut(tokenized: Iterable[Tokenized], seq_len: int) -> tuple[Dataset, dict[str, int]]:
    parts = []
    lengths: list[int] = []
    for chunk in _chunks(tokenized):
        lengths += [len(ids) for ids, _ in chunk]
        # Nothing predicts a row's first token, so it never carries loss.
        kept = [(ids[:seq_len], free) for ids, free in chunk if min(len(ids), seq_len) > max(free, 1)]
        labels = [[IGNORED] * free + ids[free:] for ids, free in kept]
        parts.append(Dataset.from_dict({"input_ids": [ids for ids, _ in kept], "labels": labels}, _FEATURES))
    if not any(map(len, parts)):
        raise JobFailed(f"no row has a token to learn from within training.seq_len={seq_len}: raise it")
    sequences = concatenate_datasets([part for part in parts if len(part)])
    return sequences, {
        "rows": len(lengths),
        "rows_cut": sum(length > seq_len for length in lengths),
        "rows_dropped": len(lengths) - len(sequences),
        "longest_row": max(lengths),
    }


def _chunks(items: Iterable[Any]) -> Iterator[list[Any]]:
    rest = iter(items)
    while chunk := list(islice(rest, _ROWS_AT_ONCE)):
        yield chunk
