"""`gratbench fit MODEL`: what a model needs, and whether it fits a card."""

import argparse
import json
import math
from dataclasses import asdict, replace
from typing import Any

from gratbench.cli.arguments import Parser
from gratbench.errors import BadInput, JobFailed, closest
from gratbench.hardware.catalogue import Card, cards, find_card
from gratbench.hardware.nvml import local_card
from gratbench.models.source import model_config, presets
from gratbench.sizing.architecture import CannotSize, read_architecture
from gratbench.sizing.checkpoint import checkpoint_precision
from gratbench.sizing.fit import Device, Fit, Workload, fit
from gratbench.sizing.formats import KV_BITS, PRECISIONS
from gratbench.sizing.memory import GIB
from gratbench.views.fit import show_fit

DEFAULT_SEQ_LEN = 4096
LARGEST_NUMBER = 10**9
_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_key_value_heads")


def main(argv: list[str]) -> int:
    args = _parser().parse_args(argv)
    answer = _sized(args)
    if args.json:
        print(json.dumps({"model": args.model} | asdict(answer), indent=2, allow_nan=False))
    else:
        show_fit(args.model, answer)
    return 0


def answer_to(argv: list[str]) -> Fit:
    return _sized(_parser().parse_args(argv))


def _sized(args: argparse.Namespace) -> Fit:
    device = _device(args)
    try:
        return _answer(_config(args.model, args.revision), device, args)
    except CannotSize as error:
        raise CannotSize(f"{args.model}: {error}") from error


def _config(model: str, revision: str | None) -> dict[str, Any]:
    try:
        return model_config(model, revision)
    except JobFailed:
        # Only now, as a few hub ids have no owner either.
        if "/" not in model and model not in presets() and (meant := closest(model, presets())):
            raise BadInput(
                f"{model}: not a preset, and not to be had from the hub; did you mean {meant}?"
            ) from None
        raise


def _answer(config: dict[str, Any], device: Device, args: argparse.Namespace) -> Fit:
    arch = read_architecture(config)
    workload = Workload(
        seq_len=args.seq_len or min(DEFAULT_SEQ_LEN, arch.max_positions),
        concurrency=args.concurrency,
        utilization=args.utilization,
        train_seq_len=args.train_seq_len or min(Workload.train_seq_len, arch.max_positions),
        train_batch=args.train_batch,
    )
    try:
        precision = args.precision or checkpoint_precision(config) or "bf16"
    except CannotSize as error:
        raise CannotSize(f"{error}; --precision sizes the model in another format") from error
    answer = fit(arch, device, workload, precision, args.kv_precision)
    if absent := [key for key in _SIZES if key not in config.get("text_config", config)]:
        assumed = f"the config has no {', '.join(absent)}, so transformers' defaults stand in"
        return replace(answer, warnings=(*answer.warnings, assumed))
    return answer


def _device(args: argparse.Namespace) -> Device:
    overridden = args.memory_gib or args.bandwidth_gbps
    if args.gpu is None:
        device = _local_device()
    elif card := find_card(args.gpu):
        device = _catalogued(card)
    elif overridden:
        device = Device(args.gpu)
    else:
        known = ", ".join(card.name for card in cards())
        raise BadInput(
            f"--gpu {args.gpu!r} is not in the catalogue ({known}); give --memory-gib and --bandwidth-gbps"
        )
    return Device(
        name=device.name or ("the given card" if overridden else None),
        memory_bytes=round(args.memory_gib * GIB) if args.memory_gib else device.memory_bytes,
        gbps=args.bandwidth_gbps or device.gbps,
    )


def _local_device() -> Device:
    local = local_card()
    if local is None:
        return Device()
    card, total = find_card(local.name), local.memory_bytes
    # NVML's total includes a few percent that the driver keeps. Further off, it is a variant of that card.
    if card and (total is None or math.isclose(total, card.memory_gib * GIB, rel_tol=0.05)):
        return _catalogued(card)
    return Device(local.name, total)


def _catalogued(card: Card) -> Device:
    return Device(card.name, round(card.memory_gib * GIB), card.gbps)


def _parser() -> argparse.ArgumentParser:
    parser = Parser(prog="gratbench fit", description="Say what a model needs, and whether it fits a card.")
    add = parser.add_argument
    add("model", metavar="MODEL", help="a preset, a hub id, a folder or a config.json")
    add("--revision", help="of a hub model")
    add("--gpu", metavar="NAME", help="such as 5090, h100 or a100-40gb (default: this machine's card)")
    add("--memory-gib", type=positive_number, metavar="X", help="usable memory, in place of the catalogue's")
    add("--bandwidth-gbps", type=positive_number, metavar="X", help="in GB/s, in place of the catalogue's")
    add("--precision", type=str.lower, choices=PRECISIONS, help="default: the checkpoint's format, or bf16")
    add("--kv-precision", type=str.lower, choices=list(KV_BITS), default="auto", help="default: 16 bits")
    add("--seq-len", type=count, metavar="N", help=f"prompt and output a stream (default: {DEFAULT_SEQ_LEN})")
    add("--concurrency", type=count, default=Workload.concurrency, metavar="N", help="default: %(default)s")
    add("--utilization", type=share, default=Workload.utilization, metavar="X", help="default: %(default)s")
    add("--train-seq-len", type=count, metavar="N", help=f"default: {Workload.train_seq_len}")
    add("--train-batch", type=count, default=Workload.train_batch, metavar="N", help="default: %(default)s")
    add("--json", action="store_true", help="print the answer as JSON")
    return parser


def count(text: str) -> int:
    _require_within(text, LARGEST_NUMBER)
    return int(text)


def positive_number(text: str) -> float:
    _require_within(text, LARGEST_NUMBER)
    return float(text)


def share(text: str) -> float:
    _require_within(text, 1)
    return float(text)


def _require_within(text: str, most: int) -> None:
    if not 0 < float(text) <= most:
        raise argparse.ArgumentTypeError(f"must be above 0 and at most {most:,}, not {text}")
