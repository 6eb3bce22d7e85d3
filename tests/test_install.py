"""The Makefile, the pins and the image agree. Nothing here installs or needs Docker."""

import json
import os
import re
import runpy
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from gratbench.processes.child import NO_TELEMETRY

ROOT = Path(__file__).parent.parent
INSTRUCTIONS = [
    line.split(maxsplit=1)
    for line in (ROOT / "Dockerfile.blackwell").read_text().replace("\\\n", "").splitlines()
    if line and not line.startswith("#")
]


def instructions(name):
    return [rest for instruction, rest in INSTRUCTIONS if instruction == name]


def image_env():
    return dict(pair.split("=") for line in instructions("ENV") for pair in line.split())


def pins(name):
    lines = (ROOT / "requirements" / f"{name}.txt").read_text().splitlines()
    assert all(re.fullmatch(r"[\w.-]+==[\w.]+", line) for line in lines)  # so no address either
    return dict(line.split("==") for line in lines)


@pytest.fixture
def dry_run(tmp_path):
    """What make would run in tmp_path, on a machine with this NVIDIA driver."""

    def run(*arguments, driver=None, **env):
        smi = tmp_path / "nvidia-smi"
        smi.write_text("#!/bin/sh\n" + (f"echo {driver}" if driver else "echo NVIDIA-SMI has failed; exit 9"))
        smi.chmod(0o755)
        env["PATH"] = f"{tmp_path}:{os.environ['PATH']}"
        return subprocess.check_output(["make", "--dry-run", *arguments], cwd=tmp_path, env=env, text=True)

    return run


@pytest.fixture
def clone(tmp_path):
    for name in ("Makefile", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    shutil.copytree(ROOT / "requirements", tmp_path / "requirements")


def built(commands):
    return re.findall(r"-m venv (\S+)", commands)


@pytest.mark.usefixtures("clone")
@pytest.mark.parametrize(
    ("target", "driver", "environments"),
    [
        ("benchmark", None, [".venv"]),
        ("benchmark", "580.95.05", [".venv", ".venv-vllm", ".venv-unsloth"]),
        ("serving", "580.95.05", [".venv", ".venv-vllm"]),
        ("training", "580.95.05", [".venv", ".venv-unsloth"]),
        ("test", "580.95.05", [".venv"]),
        ("environments", None, [".venv-vllm", ".venv-unsloth"]),
    ],
)
def test_a_target_builds_only_the_environments_that_it_needs(dry_run, target, driver, environments):
    assert built(dry_run(target, driver=driver)) == environments


@pytest.mark.usefixtures("clone")
@pytest.mark.parametrize(("driver", "warned"), [("570.133.07", True), ("580.95.05", False), (None, False)])
def test_an_old_driver_is_named_before_the_download(dry_run, driver, warned):
    before = dry_run("install", driver=driver).partition("python3 -m venv")[0]
    said = subprocess.run(["sh", "-c", before], capture_output=True, text=True, check=True).stderr
    assert ("driver 580 or newer, and this is 570" in said) if warned else not said


def test_pips_sources_reach_uv_with_pips_precedence(tmp_path, monkeypatch):
    pytest.importorskip("pip")
    for name in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
        monkeypatch.delenv(name)
    (tmp_path / "pip.conf").write_text(
        "[global]\nindex-url = file:///general\nfind-links = /unused\n"
        "extra-index-url =\n  file:///a\n  file:///b\ntrusted-host = pips\n"
        "[install]\nindex-url = file:///for-installs\n"
    )
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    monkeypatch.setenv("PIP_FIND_LINKS", "/one /two")
    monkeypatch.setenv("UV_INSECURE_HOST", "uvs-own")
    install = runpy.run_path(str(ROOT / "requirements" / "install.py"))
    env = install["uv_environment"](install["pip_settings"]())
    assert env["UV_INDEX_URL"] == "file:///for-installs"
    assert env["UV_EXTRA_INDEX_URL"] == "file:///a file:///b"
    assert env["UV_FIND_LINKS"] == "/one,/two"
    assert env["UV_INSECURE_HOST"] == "uvs-own"


def test_every_dependency_is_pinned_within_its_bounds():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    pinned = pins("main")
    for wanted in map(Requirement, project["dependencies"] + project["optional-dependencies"]["dev"]):
        assert pinned[canonicalize_name(wanted.name)] in wanted.specifier


@pytest.mark.parametrize("name", ["main", "vllm", "unsloth"])
def test_the_images_nvcc_is_of_the_cuda_that_torch_is_pinned_to(name):
    (base,) = instructions("FROM")
    major, minor, *_ = pins(name)["cuda-toolkit"].split(".")
    assert re.match(rf"nvidia/cuda:{major}\.{minor}\.\d+-devel-", base)


def test_the_image_copies_enough_to_build_all_environments(dry_run, tmp_path):
    let_in = re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    commands = ""
    for instruction, rest in INSTRUCTIONS:
        if instruction == "COPY":
            for source in rest.split()[:-1]:
                assert Path(source).parts[0] in let_in
                (tmp_path / source).parent.mkdir(exist_ok=True)
                if not (tmp_path / source).exists():
                    (tmp_path / source).symlink_to((ROOT / source).resolve(strict=True))
        elif instruction == "RUN" and (targets := re.search(r"\bmake ([\w ]+)", rest)):
            commands += dry_run(*targets[1].split())
    assert built(commands) == [".venv", ".venv-vllm", ".venv-unsloth"]


def test_the_image_runs_the_benchmark_in_its_working_folder_and_installs_nothing(dry_run):
    home = instructions("WORKDIR")[0]
    program, *arguments = json.loads(instructions("CMD")[0].replace(home, str(ROOT)))
    commands = dry_run(*arguments, driver="580.95.05", **image_env(), ARGS="repeats=3")
    assert program == "make"
    assert commands == f"exec {home}/.venv/bin/python -m gratbench +experiment=c0 repeats=3\n"


def test_the_image_keeps_what_it_writes_in_volumes_and_sends_no_telemetry():
    env, volumes = image_env(), json.loads(instructions("VOLUME")[0])
    for folder in (env["HOME"], env["HF_HOME"], env["GRATBENCH_CACHE"], instructions("WORKDIR")[-1]):
        assert any(Path(folder).is_relative_to(volume) for volume in volumes)
    assert NO_TELEMETRY.items() <= env.items()
