import json
import re
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import save_file
from small_models import build, small_config

from gratbench import api
from gratbench.advice import fit as asking
from gratbench.cli import fit as command
from gratbench.errors import BadInput
from gratbench.metrics import GIB


@pytest.fixture(autouse=True)
def no_card(monkeypatch):
    monkeypatch.setattr(asking, "local_card", lambda: None)


@pytest.fixture
def ask(capsys):
    def answer(*argv):
        assert command.main([*argv, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return answer


@pytest.fixture
def folder(tmp_path):
    def holding(**config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return str(tmp_path)

    return holding


def test_qwen3_8b_on_an_rtx_5090(ask):
    answer = ask("qwen3-8b", "--gpu", "5090", "--seq-len", "2048", "--concurrency", "8")
    assert answer["parameters"] == 8_190_735_360
    assert answer["weights_bytes"] == 2 * 8_190_735_360
    assert answer["kv_bytes"] == 147_456 * 2048 * 8
    assert round(answer["decode_ceiling_tok_s"], 1) == 118.4
    assert answer["fits"] is True
    assert answer["unknown"] == {}
    assert {row["method"]: row["verdict"] for row in answer["training"]} == {
        "full": "no",
        "lora": "yes",
        "qlora": "yes",
    }


def test_the_verdict_turns_at_the_ends_of_the_stream_range(ask):
    streams = ask("qwen3-8b", "--gpu", "5090")["max_streams"]
    counts = streams["low"], streams["low"] + 1, streams["high"], streams["high"] + 1
    answers = [ask("qwen3-8b", "--gpu", "5090", "--concurrency", str(n)) for n in counts]
    assert [a["verdict"] for a in answers] == ["yes", "tight", "tight", "no"]
    assert [a["fits"] for a in answers] == [True, False, False, False]


def test_a_small_card_needs_four_bits(ask):
    answer = ask("qwen3-8b", "--gpu", "5070")
    verdicts = {(row["precision"], row["kv_precision"]): row["verdict"] for row in answer["serving"]}
    assert [verdicts[precision, "auto"] for precision in ("bf16", "fp8", "awq")] == ["no", "tight", "yes"]
    assert answer["kv_capacity_tokens"] == {"low": 0, "high": 0}


def test_without_a_card_its_figures_are_null_with_a_reason(ask):
    answer = ask("qwen3-8b")
    nulls = {key for key, value in answer.items() if value is None}
    assert nulls == set(answer["unknown"]) >= {"fits", "decode_ceiling_tok_s", "kv_capacity_tokens"}


@pytest.mark.parametrize(
    ("name", "nvml_mib", "usable_gib", "gbps"),
    [
        ("NVIDIA H100 80GB HBM3", 81_559, 79.2, 3350),
        ("NVIDIA H100", 97_871, 95.58, None),
        ("NVIDIA GeForce RTX 5080 Laptop GPU", 16_303, 15.92, None),
        ("NVIDIA GeForce RTX 3080", 10_240, 9.65, 760),
        ("NVIDIA GeForce RTX 3080", 12_288, 11.63, 912),
    ],
)
def test_the_local_card(ask, monkeypatch, name, nvml_mib, usable_gib, gbps):
    monkeypatch.setattr(asking, "local_card", lambda: SimpleNamespace(name=name, memory_bytes=nvml_mib << 20))
    device = ask("qwen3-8b")["device"]
    assert (round(device["memory_bytes"] / GIB, 2), device["gbps"]) == (usable_gib, gbps)


def test_the_answer_says_which_of_two_sizes_a_bare_name_means(ask):
    (warning,) = ask("qwen3-4b", "--gpu", "4060ti")["warnings"]
    assert "the larger, the RTX 4060 Ti 16GB; for the other, give --gpu 4060-ti-8gb" in warning
    assert not ask("qwen3-4b", "--gpu", "4060ti-16gb")["warnings"]


def test_the_given_memory_chooses_among_two_sizes(ask):
    assert ask("qwen3-4b", "--gpu", "a100", "--memory-gib", "40")["device"]["gbps"] == 1555


def test_a_speed_that_is_not_predicted_has_a_reason(cli):
    shown = cli("fit", "qwen3-8b", "--memory-gib=24", "--bandwidth-gbps=900").out
    assert "tok/s per stream, predicted ?" in shown
    assert "? a speed is predicted only on a card of the catalogue" in shown


def test_a_card_outside_the_catalogue(ask):
    answer = ask("qwen3-8b", "--gpu", "A40", "--memory-gib", "44.5")
    assert answer["fits"] is True
    assert answer["unknown"] == {"decode_ceiling_tok_s": "the bandwidth of A40 is not known"}
    assert round(ask("qwen3-8b", "--bandwidth-gbps", "896")["decode_ceiling_tok_s"], 1) == 59.2


def test_a_quantized_checkpoint_is_sized_in_its_format(ask, folder):
    model = folder(model_type="gpt_oss", quantization_config={"quant_method": "mxfp4"})
    stored, wide = ask(model, "--gpu", "h100"), ask(model, "--gpu", "h100", "--precision", "bf16")
    assert (stored["precision"], stored["fits"], wide["fits"]) == ("mxfp4", True, False)


HQQ = small_config("llama", num_hidden_layers=2) | {"quantization_config": {"quant_method": "hqq"}}


def test_an_unknown_format_takes_its_size_from_the_checkpoints_headers(ask, folder, tmp_path):
    save_file({"packed": np.zeros(50_000, np.uint8)}, tmp_path / "model.safetensors")
    answer = ask(folder(**HQQ), "--gpu", "5090")
    assert (answer["precision"], answer["weights_bytes"], answer["fits"]) == ("hqq", 50_000, True)
    assert answer["speeds"] == []


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        ({}, "it has no safetensors files"),
        ({"model.safetensors": "cut off"}, "not a whole safetensors file"),
        ({"model.safetensors.index.json": '{"weight_map": {"a": "model-2.safetensors"}}'}, "lacks model-2"),
    ],
)
def test_an_unknown_format_without_its_files_gets_no_verdict(ask, folder, tmp_path, files, reason):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    answer = ask(folder(**HQQ), "--gpu", "5090")
    assert (answer["precision"], answer["weights_bytes"], answer["verdict"]) == ("hqq", None, None)
    assert {key for key, value in answer.items() if value is None} == answer["unknown"].keys()
    assert reason in answer["unknown"]["weights_bytes"]


def test_an_unknown_format_leaves_the_other_formats_sized(folder, capsys):
    command.main([folder(**HQQ), "--gpu", "2x5090"])
    shown = capsys.readouterr().out
    assert "? GiB at hqq" in shown
    assert re.search(r"awq +auto .* yes", shown)


def test_a_length_beyond_the_models_is_warned_of(ask, folder):
    model = folder(model_type="llama", max_position_embeddings=1024)
    (defaults,) = ask(model)["warnings"]
    assert "the config has no vocab_size" in defaults
    assert "1,024" in ask(model, "--seq-len", "1025")["warnings"][0]


@pytest.mark.parametrize(
    "option",
    [
        "--gpu=2080ti",
        "--precision=int3",
        "--kv-precision=awq",
        "--rank=0",
        "--seq-len=0",
        "--seq-len=1.5",
        "--concurrency=-1",
        "--utilization=90",
        "--utilization=nan",
        "--memory-gib=inf",
        "--bandwidth-gbps=fast",
        "--colour=red",
    ],
)
def test_bad_input_is_one_line_that_names_the_option(option):
    with pytest.raises(BadInput, match=option.split("=")[0]) as raised:
        command.main(["qwen3-8b", option])
    assert "\n" not in str(raised.value)


def test_an_architecture_that_cannot_be_sized_is_named(folder):
    with pytest.raises(BadInput, match="chatglm"):
        command.main([folder(model_type="chatglm")])


@pytest.mark.parametrize("model_type", ["mamba", "deepseek_v32", "openai-gpt"])
def test_the_memory_is_given_where_the_speed_is_not_known(ask, folder, model_type):
    answer = ask(folder(**small_config(model_type, num_hidden_layers=2)), "--gpu", "5090")
    assert (answer["verdict"], answer["speeds"]) == ("yes", [])
    assert "not known for this model" in answer["unknown"]["speeds"]


def test_the_weights_are_given_where_transformers_cannot_run_the_model(ask, folder):
    config = small_config(
        "bamba", num_hidden_layers=2
    )  # its code needs a layer of attention, and it has none
    answer = ask(folder(**config), "--gpu", "5090")
    assert answer["weights_bytes"] == 2 * build(config, "meta").num_parameters()
    assert {key for key, value in answer.items() if value is None} == answer["unknown"].keys() - {"speeds"}
    assert answer["fits"] is None


@pytest.mark.parametrize(("backend", "rank"), [("trl", "16"), ("unsloth", "256")])
def test_the_largest_batch_is_the_last_that_fits(ask, backend, rank):
    def qlora(batch):
        answer = ask("qwen3-8b", "--gpu", "4090", "--rank", rank, "--train-batch", str(batch))
        return next(r for r in answer["training"] if (r["method"], r["backend"]) == ("qlora", backend))

    most = qlora(1)["max_batch"]
    batches = most["low"], most["low"] + 1, most["high"], most["high"] + 1
    assert [qlora(batch)["verdict"] for batch in batches] == ["yes", "tight", "tight", "no"]


def test_the_rank_changes_only_the_training_with_adapters(ask):
    usual, wide = (ask("qwen3-8b", "--gpu", "4090", "--rank", rank)["training"] for rank in ("16", "256"))
    grown = {
        a["method"] for a, b in zip(usual, wide, strict=True) if b["allocated_bytes"] > a["allocated_bytes"]
    }
    assert grown == {"lora", "qlora"}
    assert usual[0]["max_batch"] == {"low": 0, "high": 0}


def test_the_table_prints_a_users_text_as_it_is(capsys, folder):
    command.main([folder(model_type="mixtral"), "--gpu", "[/red]:fire:", "--memory-gib", "48"])
    shown = capsys.readouterr().out
    assert "[/red]:fire:, 48.00 GiB" in shown
    assert "12,879,925,248 active" in shown
    assert "mixture of experts" in shown


def test_nothing_heavy_is_imported():
    script = (
        "import sys; from gratbench.cli.fit import main; main(['qwen3-8b', '--gpu', '5090']);"
        "assert not {'torch', 'transformers', 'mlflow'} & set(sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert "118.4 tok/s" in done.stdout


def test_several_models_give_a_list_with_nvfp4_among_the_rows(ask):
    small, large = ask("qwen3-4b", "qwen3-32b", "--gpu", "5090", "--seq-len", "4.5k", "--concurrency", "8")
    assert (small["model"], small["workload"]["seq_len"], small["fits"], large["fits"]) == (
        "qwen3-4b",
        4608,
        True,
        False,
    )
    assert ("nvfp4", "fp8", "yes") in [
        (r["precision"], r["kv_precision"], r["verdict"]) for r in large["serving"]
    ]


def test_the_speed_is_that_of_the_load_and_advises_own(ask):
    answer = ask(
        "qwen3-32b", "--gpu", "5090", "--precision", "awq", "--seq-len", "4608", "--concurrency", "8"
    )
    speed, narrow = (
        next(s for s in answer["speeds"] if s["precision"] == "awq" and s["kv_precision"] == kv)
        for kv in ("auto", "fp8")
    )
    assert speed["ceiling_tok_s"] == pytest.approx(1792e9 / (answer["decode_bytes"] + answer["kv_bytes"]))
    assert speed["predicted_tok_s"]["high"] <= speed["ceiling_tok_s"] < 67
    load = {"input_len": 4606, "output_len": 4, "concurrency": 8}
    (advised,) = api.advise("qwen3-32b", gpu="5090", precision="awq", kv_precision="fp8", **load).candidates
    assert narrow["predicted_tok_s"]["value"] == pytest.approx(1000 / advised.decode_step_ms.value)


def test_a_dataset_sets_the_memory_and_the_time_of_an_epoch(ask, smol_files, tmp_path):
    def answer(rows, *options):
        (file := tmp_path / f"{len(rows)}.jsonl").write_text(
            "\n".join(json.dumps({"text": row}) for row in rows)
        )
        return ask(str(smol_files), "--gpu", "5090", "--dataset", str(file), *options)

    rows = [" the" * 99, " the" * 299]
    short, long, cut = answer(rows), answer(rows * 10), answer(rows, "--train-seq-len", "200")
    assert (short["dataset"], cut["dataset"]) == (
        {"rows": 2, "tokens": 400, "rows_cut": 0},
        {"rows": 2, "tokens": 300, "rows_cut": 1},
    )
    assert "cannot tell them apart" in " ".join(short["warnings"])
    by_hand = ask(str(smol_files), "--gpu", "5090", "--train-seq-len", "300")
    for few, more, full in zip(short["training"], long["training"], by_hand["training"], strict=True):
        assert few["allocated_bytes"] == full["allocated_bytes"]
        assert full["epoch_s"] is None
        assert more["epoch_s"]["value"] == pytest.approx(10 * few["epoch_s"]["value"])
    with pytest.raises(BadInput, match=r"missing\.csv"):
        ask("qwen3-8b", "--dataset", str(tmp_path / "missing.csv"))


@pytest.mark.parametrize(
    ("row", "warning"),
    [
        ({"prompt": "Why?", "completion": "Because.", "context": "It rains. " * 20}, "the column context"),
        (
            {
                "messages": [
                    {"role": "user", "content": "Will it rain?"},
                    {"role": "assistant", "content": "I will look.", "tool_calls": [{"name": "forecast"}]},
                ]
            },
            "the chat template leaves out the tool calls",
        ),
    ],
)
def test_text_that_the_epoch_leaves_out_gets_a_warning(ask, smol_files, tmp_path, row, warning):
    (file := tmp_path / "rows.jsonl").write_text(json.dumps(row))
    assert warning in " ".join(ask(str(smol_files), "--gpu", "5090", "--dataset", str(file))["warnings"])


def test_without_a_tokenizer_the_reasoning_counts_too(ask, folder, tmp_path):
    answer = {"role": "assistant", "content": "Rain", "reasoning_content": "word" * 300}
    (file := tmp_path / "rows.jsonl").write_text(
        json.dumps({"messages": [{"role": "user", "content": "Why?"}, answer]})
    )
    assert ask(folder(model_type="qwen3"), "--dataset", str(file))["dataset"]["tokens"] == 312


@pytest.mark.parametrize(("words", "is_equal"), [(20, True), (4000, False)])
def test_equal_epochs_of_the_methods_are_explained(ask, smol_files, tmp_path, words, is_equal):
    (file := tmp_path / "rows.jsonl").write_text(f"{json.dumps({'text': ' the' * words})}\n" * 16)
    batches = ["--train-seq-len", "4k", "--train-batch", "16"]
    answer = ask(str(smol_files), "--gpu", "h200", "--dataset", str(file), *batches)
    seconds = {row["epoch_s"]["value"] for row in answer["training"] if row["backend"] == "trl"}
    assert (len(seconds) == 1) == is_equal
    assert ("wait for the CPU" in " ".join(answer["warnings"])) == is_equal


def test_a_largest_batch_that_may_be_none_is_given_at_best(capsys):
    assert command.main(["qwen3-4b", "--gpu", "5090", "--train-seq-len", "61"]) == 0
    out = capsys.readouterr().out
    assert re.search(r"full +trl .* \d+ at best", out)
    assert "with the most overhead not one row fits" in out
