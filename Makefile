PYTHON ?= python3
# The latest vLLM that is supported, and the one before it.
VLLM := 0.36
PREVIOUS_VLLM := 0.35
VENV := .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile
INSTALLED := $(VENV)/.installed

.PHONY: demo test test-slow test-long test-engine test-previous lint gpu-check install

demo: $(INSTALLED)
	$(BIN)/vllm-ssd demo

test: $(INSTALLED)
	$(PYTEST) -m 'not slow and not long' $(ARGS)

test-slow: $(INSTALLED)
	$(PYTEST) -m 'slow and not long' $(ARGS)

test-long: $(INSTALLED)
	$(PYTEST) -m long $(ARGS)

test-engine: $(INSTALLED)
	$(PYTEST) -m 'engine and not long' $(ARGS)

test-previous:
	$(MAKE) test-engine VLLM=$(PREVIOUS_VLLM) VENV=.venv-$(PREVIOUS_VLLM)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

gpu-check: $(INSTALLED)
	$(BIN)/python -m benchmarks.gpu_check $(ARGS)

install: $(INSTALLED)

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv

# Bytecode is compiled once here, since every engine imports vLLM in new processes.
$(INSTALLED): pyproject.toml Makefile | $(BIN)/uv
	$(BIN)/uv pip install --python $(BIN)/python --compile-bytecode \
		--editable '.[dev]' 'vllm==$(VLLM).*'
	touch $@
