"""How well `advise` predicts 4-bit weights and mixtures of experts, at steady points that set no constant.

python benchmarks/steady_predictions.py predict FILE        needs no GPU; commit FILE before measuring
python benchmarks/steady_predictions.py measure FILE DIR    on an H100 or H200; skips the models that DIR has
python benchmarks/steady_predictions.py table FILE DIR      needs no GPU; DIR holds sweeps or their pins

vLLM serves dummy weights, so nothing is downloaded but a tokenizer. As many servers start together as the
card holds, and then take load in turn. Further KEY=VALUE words go to gratbench.
"""

import argparse
import json
import shutil
import subprocess
import sys
import time
import urllib.request
from contextlib import ExitStack, suppress
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import yaml
from predictions import NAMES, QUIET, WIDEST_RANGE, card_named, scores, valid_points

from gratbench.advice.deployment import Load
from gratbench.advice.learn import FIGURES, MeasuredPoint, log_errors
from gratbench.baseline.pin import PinnedPoint
from gratbench.engines.launched import LOOPBACK, free_port
from gratbench.engines.vllm import Vllm
from gratbench.hardware.catalogue import Card
from gratbench.hardware.nvml import local_card
from gratbench.metrics import GIB
from gratbench.models.checkpoint import STAND_IN_TOKENIZER
from gratbench.models.source import model_config, snapshot
from gratbench.models.tokenizer import load_tokenizer
from gratbench.paths import sibling_program
from gratbench.processes.child import Child
from gratbench.sizing.architecture import read_architecture
from gratbench.sizing.memory import SERVING_OVERHEAD, kv_bytes, weights_bytes
from gratbench.sizing.predict import Setup, predict
from gratbench.sizing.step import catalogued_gpu

Point = dict[str, Any]

CARDS = ("h100", "h200")
TARGETS = {"mean_tpot_ms": 0.08, "mean_ttft_ms": 0.15, "output_throughput": 0.08}  # the largest median errors
FEWEST_POINTS = 20
LEAST_INSIDE_SHARE = 0.8  # of the points, which must lie in their predicted range
HOST_FACTORS = [tenths / 10 for tenths in range(5, 21)]
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"}
QWEN_MOE = {  # Qwen1.5-MoE-A2.7B, which has few and wide experts, and a shared one
    "architectures": ["Qwen2MoeForCausalLM"],
    "model_type": "qwen2_moe",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "num_experts": 60,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 1408,
    "shared_expert_intermediate_size": 5632,
    "max_position_embeddings": 8192,
}
MAX_MODEL_LEN = 8192
MAX_STREAMS = 256  # vLLM then still has all its usual CUDA graphs, and needs less memory to start
CACHE_MARGIN = 1.15  # for the unused ends of the cache's blocks
WINDOWS = ["repeats=2", "serving.duration_s=3"]
PATIENCE_S = 400


class Model(NamedTuple):
    config: dict[str, Any]
    precision: str
    loads: list[Load]


def closed_loop(streams: int, prompt: int, reply: int) -> Load:
    return Load(prompt, reply, concurrency=streams, rate=None)


@cache
def models() -> dict[str, Model]:
    first_loads = [
        closed_loop(1, prompt=1100, reply=112),
        closed_loop(4, prompt=2200, reply=96),
        closed_loop(12, prompt=450, reply=128),
        closed_loop(24, prompt=1150, reply=96),
        closed_loop(60, prompt=320, reply=128),
        closed_loop(128, prompt=170, reply=112),
    ]
    second_loads = [
        closed_loop(1, prompt=3000, reply=80),
        closed_loop(3, prompt=260, reply=112),
        closed_loop(7, prompt=1800, reply=96),
        closed_loop(18, prompt=700, reply=112),
        closed_loop(44, prompt=380, reply=96),
        closed_loop(128, prompt=140, reply=88),
    ]
    in_awq = {"dtype": "float16", "quantization_config": AWQ}
    in_bf16 = {"dtype": "bfloat16"}
    # In this order, two fit an H100 together. All four fit an H200.
    return {
        "qwen3-30b-a3b": Model(model_config("qwen3-30b-a3b") | in_bf16, "bf16", first_loads),
        "llama-3.1-8b": Model(model_config("llama-3.1-8b") | in_awq, "awq", first_loads),
        "qwen1.5-moe-a2.7b": Model(QWEN_MOE | in_bf16, "bf16", second_loads),
        "qwen3-14b": Model(model_config("qwen3-14b") | in_awq, "awq", second_loads),
    }


def predictions() -> list[Point]:
    return [predicted_point(name, model, load) for name, model in models().items() for load in model.loads]


def predicted_point(name: str, model: Model, load: Load) -> Point:
    point = {"model": name, "streams": load.concurrency, "prompt": load.input_len, "reply": load.output_len}
    for card in map(card_named, CARDS):
        point[card.name] = prediction(setup_of(model, card), load)
    return point


def setup_of(model: Model, card: Card) -> Setup:
    # A router with dummy weights has no favourite experts.
    return Setup(read_architecture(model.config), catalogued_gpu(card), model.precision, even_routing=True)


def prediction(setup: Setup, load: Load) -> dict[str, dict[str, float]]:
    predicted = asdict(predict(setup, load.traffic()))
    return {figure: {end: round(value, 3) for end, value in predicted[figure].items()} for figure in FIGURES}


def cache_bytes(model: Model) -> int:
    arch = read_architecture(model.config)
    return round(
        CACHE_MARGIN * max(kv_bytes(arch, load.tokens, load.concurrency or 1) for load in model.loads)
    )


def groups_that_fit(names: list[str], card: Card) -> list[list[str]]:
    groups: list[list[str]] = []
    free_bytes = 0.0
    for name in names:
        model = models()[name]
        weights = weights_bytes(read_architecture(model.config), model.precision)
        needed = weights + cache_bytes(model) + SERVING_OVERHEAD.high
        if needed > free_bytes:
            groups.append([])
            free_bytes = card.memory_gib * GIB
        groups[-1].append(name)
        free_bytes -= needed
    return groups


def write_dummy(model: Model, folder: Path) -> None:
    """Writes a checkpoint without weights. Its tokenizer has a word for each id that the model can sample."""
    source = snapshot(STAND_IN_TOKENIZER, None).path
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source / "tokenizer_config.json", folder / "tokenizer_config.json")
    tokenizer = json.loads((source / "tokenizer.json").read_bytes())
    words = tokenizer["model"]["vocab"]
    for token in range(len(words), model.config["vocab_size"]):
        words[f"Ġword{token}"] = token  # Ġ stands for a space
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    special = json.loads((source / "config.json").read_bytes())
    config = model.config | {key: special[key] for key in ("bos_token_id", "eos_token_id")}
    (folder / "config.json").write_text(json.dumps(config))


class Server(NamedTuple):
    child: Child
    url: str


def start(name: str, program: str, folder: Path) -> Server:
    model = models()[name]
    dummy = folder / "dummies" / name
    write_dummy(model, dummy)
    port = free_port()
    flags = {
        "--served-model-name": name,
        "--host": LOOPBACK,
        "--port": port,
        "--load-format": "dummy",
        "--max-model-len": MAX_MODEL_LEN,
        "--max-num-seqs": MAX_STREAMS,
        "--kv-cache-memory-bytes": cache_bytes(model),
        "--gpu-memory-utilization": 0.1,  # vLLM only checks that this much is free
    }
    command = [program, "serve", str(dummy), *(str(word) for flag in flags.items() for word in flag)]
    return Server(Child(command, folder / f"{name}.log", Vllm.env), f"http://{LOOPBACK}:{port}")


def becomes_ready(server: Server) -> bool:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    give_up = time.monotonic() + PATIENCE_S
    while server.child.wait(1) is None and time.monotonic() < give_up:
        with suppress(OSError), direct.open(f"{server.url}/health", timeout=10):
            return True
    return False


def send_loads(name: str, url: str, card: Card, folder: Path, overrides: list[str]) -> None:
    tokenizer = load_tokenizer(snapshot(STAND_IN_TOKENIZER, None).path)
    template_tokens = tokenizer.count_requests(["word"], "chat")[0] - 1
    points = [
        {
            "serving.concurrency": load.concurrency,
            "serving.input_len": load.input_len - template_tokens,
            "serving.output_len": load.output_len,
        }
        for load in models()[name].loads
    ]
    experiment = folder / f"{name}.yaml"
    experiment.write_text(yaml.safe_dump({"stages": ["serving"], "points": points}))
    keys = {
        "+experiment": experiment,
        "engine": "endpoint",
        "engine.url": url,
        "engine.served_model": name,
        "engine.max_model_len": MAX_MODEL_LEN,
        "engine.hardware": f"'{card.name}'",
        "model.id": folder / "dummies" / name,
        "model.tokenizer": STAND_IN_TOKENIZER,
        "precision": models()[name].precision,
        "serving.temperature": 1,  # greedy replies would repeat one token, which takes the same experts
        "serving.warmup": 2,
        "output_dir": folder / name,
    }
    words = [f"{key}={value}" for key, value in keys.items()]
    subprocess.run([sys.executable, "-m", "gratbench", *words, *WINDOWS, *QUIET, *overrides], check=False)


def measure(card: Card, program: str, folder: Path, overrides: list[str]) -> None:
    missing = [name for name in models() if not (folder / name).exists()]
    for group in groups_that_fit(missing, card):
        with ExitStack() as running:
            servers = {}
            for name in group:
                servers[name] = start(name, program, folder)
                running.enter_context(servers[name].child)
            # A server that is still starting would disturb the others, so all are waited for first.
            ready = [name for name in group if becomes_ready(servers[name])]
            for name in set(group).difference(ready):
                print(servers[name].child.failure(f"{name} did not start"), flush=True)
                servers[name].child.stop()
            for name in ready:
                send_loads(name, servers[name].url, card, folder, overrides)


def steady_pairs(points: list[Point], folder: Path) -> list[tuple[Point, PinnedPoint]]:
    """Returns each point that settled, as its prediction for the card that ran it and its measurement."""
    pairs = []
    for point in points:
        for measured in valid_points(folder, point["model"], "serving"):
            load = measured.config["serving.concurrency"], measured.config["serving.output_len"]
            if measured.load == "steady" and load == (point["streams"], point["reply"]):
                pairs.append((point | {"ours": point[measured.config["engine.hardware"]]}, measured))
    return pairs


def print_points(pairs: list[tuple[Point, PinnedPoint]]) -> None:
    print("| Model | In, out | Streams | TPOT ms | TTFT ms | Output tok/s |\n|---|---|---|---|---|---|")
    for point, measured in pairs:
        cells = []
        for figure in FIGURES:
            real = measured.mean(figure) or 0
            cells.append(f"{real:,.1f} ({point['ours'][figure]['value'] / real - 1:+.0%})")
        model = f"{point['model']} {measured.config['precision']}"
        print(
            f"| {model} | {point['prompt']:,}, {point['reply']} | {point['streams']} | {' | '.join(cells)} |"
        )


def share_in_narrow_ranges(pairs: list[tuple[Point, PinnedPoint]], figure: str) -> float:
    """Returns the share of the points that lie in their ranges, once those are cut to the target's width."""
    inside = 0
    for point, measured in pairs:
        predicted = point["ours"][figure]
        real = measured.mean(figure)
        is_near = abs(real / predicted["value"] - 1) <= WIDEST_RANGE
        if is_near and predicted["low"] <= real <= predicted["high"]:
            inside += 1
    return inside / len(pairs)


def print_host_factor(pairs: list[tuple[Point, PinnedPoint]]) -> None:
    """Fits one factor on all the host's costs to the points, and prints the errors that remain."""
    samples = [sample_of(point, measured) for point, measured in pairs]
    errors = {factor: errors_on_host(samples, factor) for factor in HOST_FACTORS}
    best = min(HOST_FACTORS, key=lambda factor: errors[factor].mean())
    medians = zip(FIGURES, np.median(errors[best], axis=0), strict=True)
    words = [f"{NAMES[figure]} {median:.1%}" for figure, median in medians]
    print(f"With the host's costs {best:g} times as high, the median errors are: {', '.join(words)}.")


def sample_of(point: Point, measured: PinnedPoint) -> MeasuredPoint:
    setup = setup_of(models()[point["model"]], card_named(measured.config["engine.hardware"]))
    load = closed_loop(point["streams"], point["prompt"], point["reply"])
    return MeasuredPoint(setup, load.traffic(), {figure: measured.mean(figure) for figure in FIGURES})


def errors_on_host(samples: list[MeasuredPoint], factor: float) -> Any:
    """Returns the errors' sizes, with a row for each point and a column for each figure."""
    rows = [log_errors(sample.setup.on_slower_host(factor).gpu, [sample]) for sample in samples]
    return np.abs(np.expm1(np.concatenate(rows)))


def table(points: list[Point], folder: Path) -> bool:
    pairs = steady_pairs(points, folder)
    if not pairs:
        sys.exit(f"{folder} has no steady point")
    print_points(pairs)
    print(
        f"\nEach cell: measured (the prediction's error). {len(pairs)} of {len(points)} points are steady.\n"
    )

    print("| | Median error | Target | In its range | Widest range | In its range, cut to ±25% |")
    print("|---|---|---|---|---|---|")
    met = len(pairs) >= FEWEST_POINTS
    for figure in FIGURES:
        score = scores(pairs, "ours", figure)
        print(
            f"| {NAMES[figure]} | {score.median_error:.1%} | {TARGETS[figure]:.0%} "
            f"| {score.inside_share:.0%} | {score.widest_range:.0%} "
            f"| {share_in_narrow_ranges(pairs, figure):.0%} |"
        )
        has_good_ranges = score.inside_share >= LEAST_INSIDE_SHARE and score.widest_range <= WIDEST_RANGE
        met = met and has_good_ranges and score.median_error <= TARGETS[figure]
    print("\nEvery target is met.\n" if met else "\nA target is MISSED.\n")
    print_host_factor(pairs)
    return met


def card_to_measure(name: str | None) -> Card:
    local = local_card()
    card = card_named(name or (local.name if local else "a machine without a GPU"))
    if card not in map(card_named, CARDS):
        sys.exit(f"nothing is predicted for {card.name}: add it to CARDS, and predict again")
    return card


def main() -> bool:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("action", choices=("predict", "measure", "table"))
    parser.add_argument("file", type=Path)
    parser.add_argument("folder", type=Path, nargs="?", default=Path("results/steady-predictions"))
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--vllm", default=str(sibling_program("vllm", "vllm")), metavar="PROGRAM")
    parser.add_argument("--gpu", help="for a rehearsal on a CPU: the card to pretend")
    args = parser.parse_intermixed_args()
    if args.action == "predict":
        rows = ",\n".join(f"  {json.dumps(point)}" for point in predictions())
        args.file.write_text(f"[\n{rows}\n]\n")
        return True
    points = json.loads(args.file.read_text())
    if points != predictions():
        print("The predictor has changed since these predictions were written.\n", flush=True)
    folder = args.folder.resolve()
    if args.action == "measure":
        measure(card_to_measure(args.gpu), args.vllm, folder, args.overrides)
    return table(points, folder)


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
