"""Which kernel times a matrix, and what that does to a step."""

from dataclasses import replace

import pytest

from gratbench.advice.model import read_model
from gratbench.hardware.catalogue import cards, find_card
from gratbench.sizing.epoch import epoch_seconds
from gratbench.sizing.kernels import is_block_scaled
from gratbench.sizing.predict import Setup
from gratbench.sizing.step import catalogued_gpu


def setup_on(card, model, precision, **changes):
    return Setup(read_model(model).arch, catalogued_gpu(find_card(card)), precision, **changes)


@pytest.mark.parametrize(
    ("card", "model", "precision", "kernels"),
    [
        ("h100", "qwen3-8b", "awq", {"Machete"}),
        ("5090", "qwen3-8b", "awq", {"Marlin"}),
        ("5090", "qwen3-8b", "nvfp4", {"NVFP4"}),
        ("4090", "qwen3-8b", "nvfp4", {"Marlin"}),
        ("3090", "qwen3-8b", "fp8", {"Marlin"}),
        ("h100", "qwen3-30b-a3b", "awq", {"Machete", "Marlin expert"}),
        ("h100", "gpt-oss-20b", "mxfp4", {"MXFP4 expert"}),
        ("5090", "gpt-oss-20b", "mxfp4", {"Marlin expert", "Triton attention"}),
    ],
)
def test_a_format_runs_on_the_kernel_of_its_card(card, model, precision, kernels):
    assert setup_on(card, model, precision).kernels == kernels | {"16-bit"}  # the head stays wide


@pytest.mark.parametrize("precision", ["bf16", "fp8", "awq", "nvfp4", "mxfp4"])
def test_no_card_s_step_beats_its_bandwidth(precision):
    for card in cards():
        step = setup_on(card.name, "qwen3-30b-a3b", precision).step()
        assert step(8, 1000) > step.least(8, 1000), card.name


def test_unpacking_pays_at_one_stream_and_costs_in_a_prefill():
    wide, narrow = (setup_on("h100", "qwen3-14b", precision).step() for precision in ("bf16", "awq"))
    assert narrow(1, 100) < wide(1, 100)
    assert narrow(0, 0, prompt_tokens=8192) > wide(0, 0, prompt_tokens=8192)


def test_even_routing_reads_more_experts_than_a_trained_router():
    trained = setup_on("5090", "qwen3-30b-a3b", "awq")
    assert replace(trained, even_routing=True).step()(16, 100) > trained.step()(16, 100)


@pytest.mark.parametrize(
    ("checkpoint", "declared", "expected"),
    [
        ("Qwen/Qwen3-8B-FP8", None, True),
        ("Qwen/Qwen3-8B", None, False),
        ("mine", {"quant_method": "fp8", "weight_block_size": [128, 128]}, True),
        ("Qwen/Other-FP8", {"quant_method": "fp8"}, False),
    ],
)
def test_block_scales_are_told_from_the_checkpoint(checkpoint, declared, expected):
    assert is_block_scaled(checkpoint, {"quantization_config": declared}) is expected


def test_qlora_s_unpacking_weighs_most_on_short_rows():
    setup = setup_on("4090", "qwen3-32b", "bf16")

    def slowdown(length):
        qlora, lora = (
            epoch_seconds(setup.arch, setup.gpu, [length] * 8, method=method, backend="unsloth", batch=1)
            for method in ("qlora", "lora")
        )
        return qlora.value / lora.value

    assert slowdown(512) > slowdown(4096) > 1


def test_a_shared_expert_costs_the_host_time_only_outside_a_cuda_graph():
    arch = read_model("qwen3-30b-a3b").arch
    routed_down = next(matmul for matmul in arch.matmuls if matmul.routed and matmul.role == "down")
    shared_down = replace(routed_down, routed=False, count=arch.layers, active=arch.layers)
    with_shared = replace(arch, matmuls=(*arch.matmuls, shared_down))
    plain, shared = (Setup(one, catalogued_gpu(find_card("h200"))).step() for one in (arch, with_shared))
    assert shared.on_host(8, prompt_tokens=1000) > 1.5 * plain.on_host(8, prompt_tokens=1000)
    assert shared.on_host(8, prompt_tokens=100) == plain.on_host(8, prompt_tokens=100)
