"""`gratbench advise`: which model, precision and vLLM flags suit a load."""

import argparse
import json
from dataclasses import asdict

from gratbench.advice.advise import KV_PRECISIONS, PRECISIONS, advise
from gratbench.cli import Parser
from gratbench.cli.card_options import add_card_options
from gratbench.views.advice import show_advice


def main(argv: list[str]) -> int:
    options = vars(_parser().parse_intermixed_args(argv))
    as_json = options.pop("json")
    advice = advise(**options)
    if as_json:
        print(json.dumps(asdict(advice), indent=2, allow_nan=False))
    else:
        show_advice(advice)
    return 1 if advice.pick is None else 0


def _parser() -> argparse.ArgumentParser:
    parser = Parser(
        prog="gratbench advise",
        description="Predict vLLM under a load, and pick a model, a precision and a layout for it.",
    )
    add = parser.add_argument
    add("models", nargs="*", metavar="MODEL", help="presets, hub ids or folders (default: every preset)")
    add_card_options(parser)
    add(
        "--input-len",
        required=True,
        metavar="N",
        help="tokens of a prompt with its chat template, such as 4k",
    )
    add("--shared-prefix-len", metavar="N", help="how many of a prompt's tokens all prompts share")
    add("--output-len", required=True, metavar="N", help="tokens of a reply")
    add("--concurrency", metavar="N", help="users at once, each sending a request as the last one ends")
    add("--rate", metavar="R", help="or requests per second, arriving at random")
    add("--ttft-ms", metavar="X", help="the limit on the time to first token")
    add("--tpot-ms", metavar="X", help="the limit on the time per output token")
    add(
        "--attainment",
        metavar="SHARE",
        help="the share of requests that must meet the limits, such as 0.95 (default: the means must)",
    )
    add(
        "--precision", metavar="P,...", help=f"of {', '.join(PRECISIONS)} (default: those that the model has)"
    )
    caches = f"of {', '.join(KV_PRECISIONS)} (default: both, if the card has FP8 tensor cores)"
    add("--kv-precision", metavar="P,...", help=caches)
    add(
        "--from",
        dest="measured",
        metavar="DIR|PIN",
        help="a sweep or a pin to learn this machine's speeds from",
    )
    add("--json", action="store_true", help="print the answer as JSON")
    return parser
