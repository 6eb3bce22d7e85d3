"""The lengths of a training file's rows, for `fit --dataset`."""

import json
import math
from pathlib import Path

from gratbench.config import ModelConfig
from gratbench.config.training import TrainingConfig
from gratbench.errors import BadInput, JobFailed
from gratbench.models.checkpoint import tokenizer_folder
from gratbench.models.source import canonical
from gratbench.models.tokenizer import load_tokenizer
from gratbench.paths import user_path
from gratbench.tables import check_table
from gratbench.training.checks import text_left_out
from gratbench.training.dataset import read_dataset
from gratbench.training.examples import Example
from gratbench.training.survey import data_warnings, encoder_of
from gratbench.training.tokens import RefusedRow

_TOKENS_A_MESSAGE = 5  # a chat template's marks around it
_BYTES_A_TOKEN = 4  # of English text


def row_lengths(dataset: str | Path, model: str, revision: str | None) -> tuple[list[int], list[str]]:
    """In tokens, with warnings if they leave text out or could only be estimated."""
    path = user_path(dataset).resolve()
    check_table(path)
    examples = read_dataset(TrainingConfig(dataset=str(path))).examples
    try:
        folder = tokenizer_folder(ModelConfig(canonical(model), revision))
        tokenizer = load_tokenizer(folder := folder.parent if folder.is_file() else folder)
        if tokenizer.chat_template or not examples.is_chat:
            lengths = [len(ids) for ids, _ in encoder_of(tokenizer).tokenize(examples.items, False)]
            return lengths, data_warnings(str(path), examples, folder)
        lacking = "chat template"
    except JobFailed:  # `fit` also answers offline, and for a bare config.json
        lacking = "tokenizer"
    except RefusedRow as refusal:
        raise BadInput(f"{path}, {refusal}") from None
    rows = map(_text, examples.items)
    lengths = [math.ceil(len(text.encode()) / _BYTES_A_TOKEN) + marks for text, marks in rows]
    estimated = f"the model's {lacking} is not available, so {_BYTES_A_TOKEN} bytes of text count as a token"
    return lengths, [estimated, *text_left_out(examples)]


def _text(example: Example) -> tuple[str, int]:
    """And the tokens that training adds to it."""
    if isinstance(example.completion, str):
        return f"{example.prompt}{example.completion}", 1
    messages = example.messages
    calls = [
        *(example.tools or []),
        *(call for message in messages for call in message.get("tool_calls") or []),
    ]
    parts = [
        *(text for one in messages for key, text in one.items() if key != "role" and isinstance(text, str)),
        *(json.dumps(call, default=str) for call in calls),
    ]
    return "".join(parts), _TOKENS_A_MESSAGE * len(messages)
