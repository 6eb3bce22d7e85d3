"""`gratbench fit MODEL...`: what a model needs, and whether it fits one card or several."""

import argparse
import json
from dataclasses import asdict

from gratbench.advice.fit import DEFAULT_SEQ_LEN, what_fits
from gratbench.cli import Parser
from gratbench.cli.card_options import add_card_options
from gratbench.sizing.formats import KV_BITS, PRECISIONS
from gratbench.sizing.scenario import Scenario
from gratbench.views.fit import show_fits


def main(argv: list[str]) -> int:
    options = vars(_parser().parse_intermixed_args(argv))
    as_json = options.pop("json")
    models = options.pop("models")
    answers = {model: what_fits(model, **options) for model in models}
    if as_json:
        listed = [{"model": model} | asdict(answer) for model, answer in answers.items()]
        print(json.dumps(listed if len(models) > 1 else listed[0], indent=2, allow_nan=False))
    else:
        show_fits(answers)
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = Parser(prog="gratbench fit", description="Say what a model needs, and whether it fits.")
    add = parser.add_argument
    add("models", nargs="+", metavar="MODEL", help="a preset, a hub id, a folder, a config.json or a GGUF")
    add("--revision", help="of a hub model")
    add_card_options(parser)
    add("--precision", metavar="|".join(PRECISIONS), help="default: the checkpoint's format, or bf16")
    add("--kv-precision", metavar="|".join(KV_BITS), help="default: 16 bits")
    add("--seq-len", metavar="N", help=f"prompt and output, such as 8k (default: {DEFAULT_SEQ_LEN})")
    add("--concurrency", default=Scenario.concurrency, metavar="N", help="default: %(default)s")
    share = "the share of the card that a server may use (default: %(default)s); training may use all of it"
    add("--utilization", default=Scenario.utilization, metavar="X", help=share)
    add("--train-seq-len", metavar="N", help=f"default: {Scenario.train_seq_len}")
    add("--train-batch", default=Scenario.train_batch, metavar="N", help="default: %(default)s")
    add("--rank", default=Scenario.rank, metavar="N", help="of the LoRA adapters (default: %(default)s)")
    add("--dataset", metavar="FILE", help="a training file: its memory, and the time of an epoch")
    add("--json", action="store_true", help="print the answer as JSON")
    return parser
