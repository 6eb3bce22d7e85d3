# Python 3.11 to 3.13. Once .venv is built, its interpreter is the default.
PYTHON ?= $(or $(and $(wildcard .venv/installed),$(realpath .venv/bin/python)),python3)
# Overrides for the benchmark, as in: make benchmark ARGS="model=qwen3-4b repeats=3"
ARGS ?=
# uv, which make puts into each environment, or pip, which is slower.
INSTALLER ?= uv
# A folder whose environments are already built, as in the image. make then installs nothing.
PREBUILT ?=

INSTALL = requirements/install.py $(or $(filter uv pip,$(INSTALLER)),$(error INSTALLER must be uv or pip))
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

ask = $(shell $(1) -c 'import os, sys, sysconfig; print($(2))' 2>/dev/null)
version = $(call ask,$(1),sysconfig.get_python_version())
identity = $(call version,$(1)) $(call ask,$(1),os.path.realpath(sys.base_prefix))
# Gives the environment $(1) if another interpreter than PYTHON made it.
foreign = $(and $(wildcard $(1)),$(subst <$(call identity,$(PYTHON))>,,<$(call identity,$(1)/bin/python)>),$(1))

REQUIRE_PYTHON = $(if $(filter 3.11 3.12 3.13,$(call version,$(PYTHON))),,$(error $(PYTHON) \
	$(if $(call version,$(PYTHON)),is Python $(call version,$(PYTHON)),does not run), and gratbench needs Python \
	3.11 to 3.13: install one, as `uv python install 3.12` does, and add PYTHON=python3.12 to this command))
# Triton compiles a launcher at its first use, which would fail only after every download.
REQUIRE_COMPILER = $(if $(shell command -v $${CC:-gcc} || command -v $${CC:-clang}),,$(error \
	Triton needs a C compiler on a GPU machine: install gcc (apt install build-essential), or set CC))
HEADER = os.path.isfile(sysconfig.get_path("include", "posix_prefix") + "/Python.h")
REQUIRE_HEADERS = $(if $(filter True,$(call ask,$(PYTHON),$(HEADER))),,$(error \
	Triton needs Python.h on a GPU machine, and $(PYTHON) has none: install its headers \
	(apt install python$(call version,$(PYTHON))-dev), or name another interpreter in PYTHON))

define NEW_ENVIRONMENT
$(REQUIRE_PYTHON)$(if $(DRIVER),$(REQUIRE_COMPILER)$(REQUIRE_HEADERS))$(WARN_OF_DRIVER)
$(PYTHON) requirements/install.py venv $(@D) $(if $(call foreign,$(@D)),--clear)
endef

.PHONY: benchmark bandwidth vram serving training install environments test test-slow test-beside test-quick lint pins anew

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

PYTEST = OMP_NUM_THREADS=1 RAYON_NUM_THREADS=1 .venv/bin/python -m pytest
# Two workers of one thread each, so that a timed test has a core to itself.
TWO_WORKERS = --numprocesses 2 --dist loadgroup

# The slow tests often wait for a server. The quick ones use that time, at a priority that disturbs no timing.
test: install
	$(MAKE) --no-print-directory --assume-old install --jobs 2 --keep-going test-slow test-beside

test-slow: install
	$(PYTEST) $(TWO_WORKERS) -m slow

test-beside: install
	nice env $(PYTEST) -m 'not slow'

test-quick: install
	$(PYTEST) $(TWO_WORKERS) -m 'not slow'

lint: install
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

.venv/installed: pyproject.toml requirements/main.txt
	$(NEW_ENVIRONMENT)
	.venv/bin/python $(INSTALL) --constraint requirements/main.txt --editable '.[dev]'
	touch $@

.venv-%/installed: requirements/%.txt
	$(NEW_ENVIRONMENT)
	.venv-$*/bin/python $(INSTALL) --constraint $< --requirement requirements/$*.in
	touch $@

# A finished environment is made again only for a PYTHON that was asked for.
ifneq ($(origin PYTHON),file)
$(foreach one,.venv .venv-vllm .venv-unsloth,$(addsuffix /installed,$(call foreign,$(one)))): anew
endif

# Needs uv. Pins that still fit are kept; add UPGRADE=--upgrade to move them.
COMPILE = uv pip compile --quiet --no-header --no-annotate --python-version 3.11 $(UPGRADE)
pins:
	$(COMPILE) --extra dev pyproject.toml requirements/main.in --output-file requirements/main.txt
	$(COMPILE) requirements/vllm.in --output-file requirements/vllm.txt
	$(COMPILE) requirements/unsloth.in --output-file requirements/unsloth.txt
