PYTHON ?= python3
BIN := .venv/bin
# One worker more than there are cores, because many tests wait for a server or an agent.
PYTEST := $(BIN)/pytest -q -n $$(($$(nproc) + 1)) --maxprocesses 4

.PHONY: demo test test-long lint bench

demo: .venv/installed
	$(BIN)/python examples/demo.py

test: .venv/installed-test
	$(PYTEST)

test-long: .venv/installed-test
	RUNSTOW_LONG=1 $(PYTEST)

# mypy needs the torch extra installed too.
lint: .venv/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	.ci/types
	.ci/layers

# The pushes are measured with the tests' S3 server.
bench: .venv/installed-test
	$(BIN)/python benchmarks/run.py $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e .
	touch $@

.venv/installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e '.[$*]'
	touch $@
