PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile
INSTALLED := .venv/.installed

.PHONY: demo test test-slow test-long lint gpu-check install

demo: $(INSTALLED)
	$(BIN)/vllm-ssd demo

test: $(INSTALLED)
	$(PYTEST) -m 'not slow and not long' $(ARGS)

test-slow: $(INSTALLED)
	$(PYTEST) -m 'slow and not long' $(ARGS)

test-long: $(INSTALLED)
	$(PYTEST) -m long $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

gpu-check: $(INSTALLED)
	$(BIN)/python -m benchmarks.gpu_check $(ARGS)

install: $(INSTALLED)

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv

# Bytecode is compiled once here, since every engine imports vLLM in new processes.
$(INSTALLED): pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --python $(BIN)/python --compile-bytecode --editable '.[dev]'
	touch $@
