# Each target sets up what it needs. Pass flags with ARGS, as in: make serve ARGS="--quantize int8"
VENV ?= .venv
PYTHON ?= $(shell scripts/python 11 14)
EXTRA ?= $(shell scripts/extra)
SOURCES := kernels_pallas model sampling serve toolcalls
LINKS := $(addprefix .build/path/callwright/,$(SOURCES))
PINNED_JAX = $(shell sed -n 's/^jax==\(.*\); python_version >=.*/\1/p' constraints.txt)
BIN := $(VENV)/bin
INSTALL = $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: serve test test-slow test-distributed test-gguf test-deploy test-browser soak lint test-compile test-gpus test-install test-clients test-lm-eval accelerator accelerator-speed accelerator-wheels

serve: $(VENV)/.serve
	$(BIN)/callwright serve $(MODEL) $(ARGS)

test: $(VENV)/.dev
	$(BIN)/pytest --numprocesses 2 --dist loadgroup --no-loadscope-reorder -m 'not slow' $(ARGS)

# Whole models through the kernel interpreters, trained weights, and the other long tests.
test-slow: $(VENV)/.dev
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m slow $(ARGS)

# Meshes of simulated devices, and two processes over loopback.
test-distributed: $(VENV)/.dev
	$(BIN)/pytest --numprocesses 2 --dist loadgroup tests/distributed $(ARGS)

# Files that llama.cpp's own converter and quantizer write.
test-gguf: $(VENV)/.dev
	scripts/llama-cpp
	$(BIN)/pytest --numprocesses 2 --dist loadgroup tests/gguf $(ARGS)

# Lints the image and the manifests, and runs replicas behind routers, with a store. Linux only.
test-deploy: $(VENV)/.dev
	VENV=$(VENV) scripts/test-deploy

# The playground, in headless Chromium.
test-browser: $(VENV)/.dev
	VENV=$(VENV) scripts/test-browser $(ARGS)

# The soak at full length, with its figures. `make test` runs a short one.
soak: $(VENV)/.dev
	SOAK_REQUESTS=2000 $(BIN)/pytest tests/serve/server/test_process.py -k test_a_soak -s

lint: $(VENV)/.dev $(LINKS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

# The real TPU and GPU compilers, on the oldest JAX that the kernels support and on the pinned one.
# The fused kernels also go through the old one's interpreter.
test-compile:
	scripts/test-compile 0.11.2 -m 'not slow' tests/kernels_pallas/test_fused.py
	scripts/test-compile $(PINNED_JAX)

# Whole decode and prefill steps for every GPU that has no wgmma. CI compiles two of them.
test-gpus:
	ALL_GPUS=1 scripts/test-compile $(PINNED_JAX) -k test_other_gpus

# A wheel and a git URL, installed and served outside the checkout on Python 3.11.
test-install: $(VENV)/.dev
	$(BIN)/pytest tests/installed

# Real agents from npm, in a network namespace that has only loopback. It needs Linux and Node 22.
CLIENTS := @openai/codex@0.177.3 @anthropic-ai/claude-code@2.1.358 opencode-ai@1.19.5 @qwen-code/qwen-code@0.24.4
test-clients: export PATH := $(CURDIR)/.build/clients/node_modules/.bin:$(PATH):/usr/sbin
test-clients: $(VENV)/.dev
	npm install --prefix .build/clients --no-audit --no-fund $(CLIENTS)
	unshare --map-root-user --net sh -c 'ip link set lo up && $(BIN)/pytest tests/clients $(ARGS)'

# lm-evaluation-harness on the default model, through the server and through transformers.
test-lm-eval: $(VENV)/.dev
	VENV=$(VENV) scripts/test-lm-eval $(ARGS)

# Kernel and model tests, then timings, on this machine's TPU or GPU. It installs nothing, so it
# runs offline, in any Python that has JAX, Flax, pytest, safetensors, tqdm and transformers.
ACCELERATOR_PYTHON ?= $(firstword $(wildcard $(BIN)/python) python3)
accelerator accelerator-speed: export PYTHONPATH := $(CURDIR)/.build/path
accelerator: $(LINKS)
	$(ACCELERATOR_PYTHON) -m pytest --accelerator tests/kernels_pallas tests/model $(ARGS)
	$(ACCELERATOR_PYTHON) -m benchmarks.kernels

# Checks the kernels, then times and profiles the engine. Offline too: on a machine that has only
# JAX and Flax, it takes the other packages from `make accelerator-wheels`, run elsewhere.
accelerator-speed: $(LINKS)
	test ! -d .build/wheels || $(ACCELERATOR_PYTHON) -m pip install --quiet --no-index --no-deps \
		--target .build/path .build/wheels/*.whl
	$(ACCELERATOR_PYTHON) -m benchmarks.hardware $(ARGS)

accelerator-wheels: | $(BIN)/python
	$(BIN)/python -m pip download --quiet --constraint constraints.txt --dest .build/wheels \
		--python-version 3.12 --only-binary :all: huggingface_hub llguidance safetensors tokenizers tqdm

$(BIN)/python:
	@test -n "$(PYTHON)"
	"$(PYTHON)" -m venv $(VENV)

$(VENV)/.serve: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing Callwright into $(VENV)"
	$(INSTALL) --editable '.$(EXTRA)'
	@touch $@

$(VENV)/.dev: $(VENV)/.serve
	@echo "Installing the test tools, PyTorch among them"
	$(INSTALL) --editable '.[dev]'
	@touch $@

# The five folders under one name, for mypy, editors and machines that cannot install.
$(LINKS):
	@mkdir -p $(@D)
	ln -s ../../../$(@F) $@
