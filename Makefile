PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo lint test bench gpu

demo: .venv/core
	$(BIN)/loopclip demo

lint: .venv/dev
	mkdir -p .venv/typed && ln -sfn ../.. .venv/typed/loopclip
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --dist worksteal
	$(MAKE) gpu PYTHON=$(BIN)/python

# DATA is a caption table of photographs. With none, a tiny synthetic check runs.
bench: .venv/bench
	$(BIN)/python -m benchmarks.speed $(if $(DATA),--data "$(DATA)")

# Installs nothing, so that it runs on a machine with no network.
gpu:
	$(PYTHON) -m pytest -q tests/test_cuda.py tests/test_accelerator.py -k cuda
	$(PYTHON) -m benchmarks.speed $(if $(DATA),--data "$(DATA)") --rows default,old-default,old-small,wide,extract,views $(FLAGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/core: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e .
	touch $@

.venv/%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e ".[$*]"
	touch $@
