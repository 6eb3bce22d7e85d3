"""engine.adapter loads a LoRA adapter and asks for it. What an engine would apply wrongly is refused."""

import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from gratbench.config import EngineConfig, ModelConfig, Variant
from gratbench.engines.registry import engine_for
from gratbench.engines.stored import description_as_run
from gratbench.engines.vllm_adapter import check_release, require_effect
from gratbench.errors import BadInput, JobFailed
from gratbench.load.target import Target
from gratbench.models.adapter import Adapter
from gratbench.models.gguf_file import read_gguf
from gratbench.remembering import forget

WIDTH = 256  # of the tiny architecture


@pytest.fixture
def adapter(tmp_path):
    def save(width=WIDTH, r=4, extra_tensor=None, name="sql, v2", **settings):
        folder = tmp_path / name
        folder.mkdir()
        draw = np.random.default_rng(0)
        tensors = {}
        for module in ("q_proj", "o_proj"):
            prefix = f"base_model.model.model.layers.0.self_attn.{module}"
            tensors[f"{prefix}.lora_A.weight"] = draw.normal(size=(r, width)).astype(np.float32)
            tensors[f"{prefix}.lora_B.weight"] = draw.normal(size=(width, r)).astype(np.float32)
        if extra_tensor:
            tensors[extra_tensor] = np.zeros(width, np.float32)
        save_file(tensors, folder / "adapter_model.safetensors")
        settings = {"peft_type": "LORA", "r": r, "lora_alpha": 8} | settings
        (folder / "adapter_config.json").write_text(json.dumps(settings))
        return folder

    return save


@pytest.fixture
def backend(tiny_architecture):
    def make(name, adapter, args="", **keys):
        engine = EngineConfig(name, adapter=adapter and str(adapter), args=shlex.split(args), **keys)
        model = ModelConfig(str(tiny_architecture), weights="random")
        return engine_for(Variant("cpu", model, "bf16", "auto", engine))

    return make


def test_vllm_loads_the_adapter_at_its_rank_and_is_asked_for_it(gratbench_here, engine, adapter):
    folder = adapter(r=24)
    run = gratbench_here(*engine, "-m", f"engine.adapter=null,'{folder}'")
    base, tuned = run.records
    command = tuned["details"]["command"]
    assert json.loads(command[command.index("--lora-modules") + 1]) == {"name": "sql-v2", "path": str(folder)}
    assert command[command.index("--max-lora-rank") + 1] == "32"
    assert [record["details"]["served_model"] for record in run.records] == ["model", "sql-v2"]
    assert [record["variant"] for record in run.records] == ["model bf16 vllm", "model+sql-v2 bf16 vllm"]
    assert "lora" not in " ".join(word for word in base["details"]["command"] if word.startswith("--"))


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("vllm", {"use_dora": True}, "trained with use_dora"),
        ("vllm", {"modules_to_save": ["lm_head"]}, "trained with modules_to_save"),
        ("vllm", {"init_lora_weights": "pissa_niter_4"}, "changed the base model too"),
        ("vllm", {"peft_type": "IA3"}, "no LoRA adapter"),
        ("vllm", {"rank_pattern": {"q_proj": "8"}}, "gives no rank"),
        ("vllm", {"width": 576}, "of width 576, but .* has 256"),
        ("vllm", {"r": 600}, "vLLM's limit is 512"),
        ("vllm", {"extra_tensor": "base_model.model.lm_head.lora_A.weight"}, "it changes lm_head"),
        ("vllm", {"target_modules": ["q_proj", "embed_tokens"]}, "it changes embed_tokens"),
        ("llamacpp", {"extra_tensor": "model.layers.0.input_layernorm.weight"}, "is no LoRA matrix"),
        ("llamacpp", {"alpha_pattern": {"q_proj": 32}}, "cannot scale its modules differently"),
    ],
)
def test_an_adapter_that_would_not_be_served_as_trained_is_refused(backend, adapter, name, settings, message):
    with pytest.raises(BadInput, match=rf"^engine\.adapter=.*{message}"):
        backend(name, adapter(**settings)).revision()


def test_a_trainer_s_output_folder_points_to_its_checkpoint(backend, adapter):
    folder = adapter()
    with pytest.raises(BadInput, match=f"did you mean {folder}"):
        backend("vllm", folder.parent).revision()


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("vllm", "--lora-modules a=/a"),
        ("vllm", "--no-enable-lora"),
        ("llamacpp", "--lora-init-without-apply"),
    ],
)
def test_a_flag_that_would_undo_the_key_is_refused(backend, adapter, name, args):
    with pytest.raises(BadInput, match=r"engine\.adapter"):
        backend(name, adapter(), args, executable="sh").check()


@pytest.mark.parametrize("name", ["transformers", "ollama", "endpoint", "command"])
def test_other_engines_do_not_pass_the_base_off_as_the_adapter(backend, adapter, name):
    assert "engine.adapter" in backend(name, adapter()).impossible()


def test_an_adapter_with_its_model_s_name_gets_another(backend, adapter, tiny_architecture):
    engine = backend("vllm", adapter(name=tiny_architecture.name))
    assert engine.answering_adapters == [f"{engine.base_name}-adapter"]


def test_an_adapter_that_is_trained_again_is_another_revision(backend, adapter):
    folder = adapter()
    first = backend("vllm", folder).revision()
    shutil.rmtree(folder)
    forget()
    assert backend("vllm", adapter(r=8)).revision() != first


def test_a_container_gets_the_adapter_read_only(backend, adapter):
    folder = adapter(name="sql")
    command = backend("vllm", folder, image="vllm/vllm-openai:v0.36.0").command_line()
    assert f"source={folder},target={folder},readonly" in command


def test_an_old_vllm_is_not_trusted_with_a_scale_for_each_module(adapter):
    with pytest.raises(JobFailed, match="upgrade vLLM"):
        check_release(Adapter(str(adapter(alpha_pattern={"q_proj": 32}))), "0.11.0")


def test_an_adapter_that_vllm_loads_and_does_not_apply_fails_the_start(fake):
    def script(handler, body, number):
        logprob = {"base": -0.5, "ignored": -0.5, "applied": -0.51}[body["model"]]
        handler.answer(200, json.dumps({"choices": [{"logprobs": {"top_logprobs": [{" that": logprob}]}}]}))

    target = Target.parse(fake(script).url)
    require_effect(target, "base", "applied")
    with pytest.raises(JobFailed, match="exactly as for base"):
        require_effect(target, "base", "ignored")


def test_no_speed_is_learnt_from_a_run_with_an_adapter():
    config = {"engine.name": "vllm", "engine.adapter": "/adapters/sql"}
    assert description_as_run(config, environment={}).unsimulated == ("engine.adapter",)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("llama-server"), reason="llama.cpp is not on PATH")
def test_llamacpp_answers_otherwise_with_the_adapter(backend, adapter, tmp_path):
    def answer(engine):
        with engine.serve(tmp_path / "log", lambda _: None) as server:
            request = {"prompt": "One two three", "max_tokens": 8, "temperature": 0}
            _, reply = server.target.post("/v1/completions", request, 120)
        return json.loads(reply)["choices"][0]["text"]

    small = {"max_model_len": 256, "slots": 1}
    tuned = backend("llamacpp", adapter(use_rslora=True), **small)
    assert answer(tuned) != answer(backend("llamacpp", None, **small))
    # rsLoRA scales by 8 / sqrt(4), and llama.cpp by its alpha / 4.
    assert read_gguf(Path(tuned.adapter_location)).metadata["adapter.lora.alpha"] == 16
