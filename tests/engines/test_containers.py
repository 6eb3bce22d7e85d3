"""engine.image: a real llama.cpp under Podman, and stand-ins for Docker and for the cards."""

import json
import os
import shlex
import shutil
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
from fake_nvml import FakeCard, fake_nvml
from podman import containers, import_llamacpp, podman, podman_variables
from stand_in import wait_until

from gratbench.config import EngineConfig
from gratbench.engines.image import EngineImage, Needs
from gratbench.engines.mounts import mounts_for, with_absolute_paths
from gratbench.hardware.nvml import visible_cards
from gratbench.remembering import forget

IMAGE = "localhost/llama.cpp:test"
NO_NEEDS = Needs(models=[], flags=[], variables={}, variable_prefixes=())


@pytest.fixture(autouse=True)
def forget_the_runtime():
    forget()


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    if not (shutil.which("podman") and shutil.which("llama-server")):
        pytest.skip("Podman or llama.cpp is not on PATH")
    folder = tmp_path_factory.mktemp("podman")
    with pytest.MonkeyPatch.context() as patch:
        for name, value in podman_variables(folder).items():
            patch.setenv(name, value)
        try:
            import_llamacpp(IMAGE, folder)
        except subprocess.SubprocessError as error:
            pytest.skip(f"Podman cannot run a container here: {error.stderr}")
        yield IMAGE
        podman("rmi", "--force", IMAGE)


@pytest.mark.slow
@pytest.mark.xdist_group("podman")
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_real_container_serves_a_sweep_and_ends_with_it(
    number, command, image, tiny_architecture, tmp_path
):
    engine = ["engine=llamacpp", f"engine.image={image}", "engine.container_runtime=podman", "engine.slots=1"]
    flags = "engine.args=--threads 1 --ubatch-size 16"  # a larger batch would load MKL, which the image lacks
    model = [f"model.id={tiny_architecture}", "model.weights=random", "precision=q8_0"]
    load = ["stages=[serving]", "repeats=1", "serving.warmup=0", "serving.output_len=4,3000"]
    argv, folder = command("-m", *engine, flags, *model, *load)
    with subprocess.Popen(argv, cwd=tmp_path) as sweep:
        try:
            wait_until(lambda: list(folder.glob("002-*/worker.log")))
            (container,) = json.loads(podman("inspect", *containers("running")))
            descendants = psutil.Process(sweep.pid).children(recursive=True)
        finally:
            sweep.send_signal(number)
    assert not psutil.wait_procs(descendants, timeout=30)[1]
    assert not containers()

    assert container["State"]["Pid"] in [process.pid for process in descendants]  # so it counts as ours
    assert [mount["RW"] for mount in container["Mounts"]] == [False]
    (record,) = [json.loads(path.read_text()) for path in folder.glob("*/result.json")]
    assert record["metrics"]["server_output_tokens"]["value"] == 4 * 4
    assert record["environment"]["image_id"] == f"sha256:{container['Image']}"
    assert "sha256:" in record["environment"]["image_digest"]


@pytest.fixture
def docker(tmp_path, monkeypatch):
    """Puts a stand-in for Docker's program first on PATH. It notes each call, and describes a container."""
    calls = tmp_path / "calls"
    described = tmp_path / "container.json"
    image = [{"Id": "sha256:1d", "RepoDigests": ["vllm/vllm-openai@sha256:d1"], "Config": {}}]
    script = f"""#!/bin/sh
printf '%s\\n' "$*" >> {calls}
case "$1" in
  image) echo '{json.dumps(image)}' ;;
  container) cat {described} ;;
esac
"""
    (tmp_path / "docker").write_text(script)
    (tmp_path / "docker").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    return EngineConfig(image="vllm/vllm-openai:v1", container_runtime="docker")


def test_docker_gets_the_jobs_cards_by_uuid_and_the_container_is_removed_by_name(docker, tmp_path):
    with fake_nvml(*(FakeCard(uuid=f"GPU-{number}") for number in range(4)), visible="3,1"):
        image = EngineImage(docker, visible_cards(), is_entrypoint=False)
        with image.start(["vllm", "serve"], NO_NEEDS, tmp_path / "log") as child:
            child.wait()
    *_, started, removed = (tmp_path / "calls").read_text().splitlines()
    assert '--gpus "device=GPU-3,GPU-1"' in started
    assert "--env CUDA_VISIBLE_DEVICES=1,0" in started
    assert started.endswith("--entrypoint vllm 1d serve")
    assert removed == f"rm --force {started.split()[3]}"
    assert image.facts["image_digest"] == "vllm/vllm-openai@sha256:d1"


@pytest.mark.parametrize(("container_id", "is_seen"), [("c0ffee", True), ("in-a-virtual-machine", False)])
def test_a_daemons_container_is_ours_only_if_its_processes_are_here(container_id, is_seen, docker, tmp_path):
    with subprocess.Popen(["sh", "-c", "cat; true", "c0ffee"], stdin=subprocess.PIPE) as monitor:
        (first,) = wait_until(psutil.Process(monitor.pid).children)
        described = [{"Id": container_id, "State": {"Pid": first.pid}}]
        (tmp_path / "container.json").write_text(json.dumps(described))
        with EngineImage(docker, (), is_entrypoint=False).start(
            ["vllm"], NO_NEEDS, tmp_path / "log"
        ) as child:
            assert child.ancestor() == (monitor.pid if is_seen else None)


@pytest.fixture
def plan_without_runtime(cli, tiny_architecture, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    keys = [
        "profile=gpu",
        "stages=[serving]",
        f"model.id={tiny_architecture}",
        "engine.image=vllm/vllm-openai:v1",
    ]
    return lambda *overrides: cli(*keys, *overrides, "--plan")


@pytest.mark.parametrize(
    ("runtime", "cards"),
    [
        ("null", ["--gpus", '"device=0,1"']),
        ("podman", ["--device", "nvidia.com/gpu=0", "--device", "nvidia.com/gpu=1"]),
    ],
)
def test_the_plan_shows_the_command_without_either_program(
    runtime, cards, plan_without_runtime, tiny_architecture
):
    run = plan_without_runtime("engine.tensor_parallel=2", f"engine.container_runtime={runtime}")
    shown = " ".join(run.out.split())
    assert run.code == 0, run.err
    assert shlex.join(cards) in shown
    assert f"target={tiny_architecture},readonly" in shown
    assert f"--entrypoint vllm vllm/vllm-openai:v1 serve {tiny_architecture}" in shown
    assert "--host 127.0.0.1" in shown
    assert "a run here would be refused: engine.image=vllm/vllm-openai:v1 needs" in shown


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("engine.image=--privileged", "must be a name such as"),
        ("engine.image=null engine.container_runtime=podman", "need engine.image"),
        ("engine=transformers", "takes no engine.image"),
        ("engine.container_args=[--privileged]", "--privileged cannot be set"),
        ("engine.container_args=[-dit]", "-dit cannot be set"),
        ("engine.container_args=[-p8000:8000]", "cannot be set"),
        ("engine.container_args=[-e,CUDA_VISIBLE_DEVICES]", "may not choose cards"),
        ("engine.container_args=[-e,NAME=value]", "export NAME"),
        ("engine.container_args=[-eNAME=value]", "write a space"),
        ("engine.container_args=[other/image]", "takes only flags"),
    ],
)
def test_refusal(override, words, plan_without_runtime):
    run = plan_without_runtime(*override.split())
    assert run.code == 2
    assert words in run.err


@pytest.mark.parametrize(
    "word", ["{}/a.gguf", "--lora={}/a.gguf:0.5", "sql={}/a.gguf", '{{"model": "{}/a.gguf"}}', "auto"]
)
def test_a_relative_path_in_a_flag_is_made_absolute(word, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.gguf").touch()
    Path("auto").mkdir()
    assert with_absolute_paths(word.format(".")) == word.format(tmp_path)


def test_a_model_in_the_hubs_cache_is_mounted_with_the_files_that_it_links_to(tmp_path):
    snapshot = tmp_path / "snapshots" / "main"
    snapshot.mkdir(parents=True)
    (tmp_path / "blobs").mkdir()
    (tmp_path / "blobs" / "1d").touch()
    (snapshot / "model.safetensors").symlink_to("../../blobs/1d")
    assert list(mounts_for([snapshot])) == [snapshot, tmp_path / "blobs"]


def test_every_part_of_a_split_gguf_is_mounted(tmp_path):
    parts = [tmp_path / f"model-0000{number}-of-00002.gguf" for number in (1, 2)]
    for file in (*parts, tmp_path / "other.gguf"):
        file.touch()
    assert list(mounts_for(parts[:1])) == parts
