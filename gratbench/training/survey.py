"""Finds out what a tokenizer makes of a dataset, before any model loads."""

import math
from pathlib import Path
from random import Random

from gratbench.activity import doing
from gratbench.errors import BadInput
from gratbench.models.tokenizer import Tokenizer, load_template, load_tokenizer
from gratbench.remembering import remembered
from gratbench.training.checks import text_left_out
from gratbench.training.dropped import dropped_by_template
from gratbench.training.examples import Examples
from gratbench.training.tokens import Encoder, RefusedRow, teaches

_MOST_COUNTED_CHARACTERS = 10_000_000  # a few seconds of tokenizing


@remembered
def data_warnings(name: str, examples: Examples, tokenizer: Path) -> list[str]:
    """Warns of text that would not be trained on. Raises BadInput if the chat template cannot be used."""
    if not examples.is_chat:
        return text_left_out(examples)
    template = load_template(tokenizer)
    if not template.source:
        raise BadInput(
            f"training.dataset={name} holds chat messages, but the tokenizer has no chat "
            "template: name one that has in training.tokenizer"
        )
    try:
        with doing("trying the chat template"):
            return text_left_out(examples) + dropped_by_template(template.apply, examples.items)
    except RefusedRow as refusal:
        raise BadInput(f"training.dataset={name}, {refusal}") from None


def encoder_of(tokenizer: Tokenizer) -> Encoder:
    return Encoder(
        tokenizer.ids, tokenizer.template.apply, tokenizer.template.special_tokens.get("eos_token")
    )


@remembered
@doing("counting the dataset's tokens")
def row_lengths(
    name: str, examples: Examples, tokenizer: Path, completion_only: bool
) -> list[tuple[int, int]]:
    """Returns each row's tokens, and how many of them carry no loss. A large dataset is sampled."""
    encoder = encoder_of(load_tokenizer(tokenizer))
    items = examples.items
    characters = sum(len(f"{item.prompt}{item.completion}{item.tools or ''}") for item in items)
    share = _MOST_COUNTED_CHARACTERS / characters
    sample = items if share >= 1 else Random(0).sample(items, math.ceil(share * len(items)))
    try:
        return [(len(ids), without_loss) for ids, without_loss in encoder.tokenize(sample, completion_only)]
    except RefusedRow as refusal:
        raise BadInput(f"training.dataset={name}, {refusal}") from None


def size_in_words(examples: Examples, lengths: list[tuple[int, int]], seq_len: int) -> str:
    """Describes the figures that the Record will have: the rows, the tokens, and rows cut or left out."""
    kept = [
        min(length, seq_len) for length, without_loss in lengths if teaches(length, without_loss, seq_len)
    ]
    too_long = [length for length, _ in lengths if length > seq_len]
    is_sample = len(lengths) != len(examples.items)
    scale = len(examples.items) / len(lengths)
    about = "about " if is_sample else ""

    rows = len(examples.items) + examples.blank_rows
    words = f"{rows:,} rows and {about}{scale * sum(kept):,.0f} tokens"
    if is_sample:
        words += f" (from a sample of {len(lengths):,} rows)"
    omissions = []
    if too_long:
        omissions.append(f"{about}{scale * len(too_long):,.0f} cut at training.seq_len={seq_len}")
    if dropped := scale * (len(lengths) - len(kept)) + examples.blank_rows:
        omissions.append(f"{about}{dropped:,.0f} left out")
    if omissions:
        words += f", with {' and '.join(omissions)}"
    return words
