PYTHON ?= python3
# Overrides for the benchmark, as in: make benchmark ARGS="model=qwen3-4b repeats=3"
ARGS ?=
# uv, which make puts into each environment, or pip, which is slower.
INSTALLER ?= uv
# A folder whose environments are already built, as in the image. make then installs nothing.
PREBUILT ?=

INSTALL_uv = requirements/install.py
INSTALL_pip = -m pip install
INSTALL = $(or $(INSTALL_$(INSTALLER)),$(error INSTALLER must be uv or pip)) --quiet
# exec, so that no shell stands between a signal and gratbench.
BENCHMARK = exec $(if $(PREBUILT),$(PREBUILT)/).venv/bin/python -m gratbench +experiment=c0

DRIVER := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | grep -om1 '^[0-9]\+')
ifeq ($(PREBUILT),)
OWN_ENVIRONMENT := .venv/installed
ENGINE_ENVIRONMENTS := $(if $(DRIVER),.venv-vllm/installed .venv-unsloth/installed)
endif
# Said before the download, as the pinned torch builds are for CUDA 13.
WARN_OF_DRIVER = @[ $(or $(DRIVER),580) -ge 580 ] || \
	echo 'The pinned packages need NVIDIA driver 580 or newer, and this is $(DRIVER): see docs/install.md' >&2

.PHONY: benchmark bandwidth vram serving training install environments test lint pins

benchmark: install $(ENGINE_ENVIRONMENTS)
	$(BENCHMARK) $(ARGS)

bandwidth vram: install
serving: install $(filter %-vllm/installed,$(ENGINE_ENVIRONMENTS))
training: install $(filter %-unsloth/installed,$(ENGINE_ENVIRONMENTS))
bandwidth vram serving training:
	$(BENCHMARK) 'stages=[$@]' $(ARGS)

install: $(OWN_ENVIRONMENT)

# The newest vLLM and Unsloth conflict, so each gets an environment, where gratbench looks for it.
environments: .venv-vllm/installed .venv-unsloth/installed

test: install
	OMP_NUM_THREADS=1 .venv/bin/python -m pytest --numprocesses 2 --dist worksteal -m 'not timed'
	.venv/bin/python -m pytest -m timed

lint: install
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

.venv/installed: pyproject.toml requirements/main.txt
	$(WARN_OF_DRIVER)
	$(PYTHON) -m venv .venv
	.venv/bin/python $(INSTALL) --constraint requirements/main.txt --editable '.[dev]'
	touch $@

.venv-%/installed: requirements/%.txt
	$(WARN_OF_DRIVER)
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/python $(INSTALL) --constraint $< --requirement requirements/$*.in
	touch $@

# Needs uv. Pins that still fit are kept; add UPGRADE=--upgrade to move them.
COMPILE = uv pip compile --quiet --no-header --no-annotate --python-version 3.11 $(UPGRADE)
pins:
	$(COMPILE) --extra dev pyproject.toml requirements/main.in --output-file requirements/main.txt
	$(COMPILE) requirements/vllm.in --output-file requirements/vllm.txt
	$(COMPILE) requirements/unsloth.in --output-file requirements/unsloth.txt
