PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-slow lint

demo: $(VENV)/.base
	$(BIN)/python examples/inception_block.py demo/inception_block.onnx
	$(BIN)/npulab run demo/inception_block.onnx --out demo/run

test: $(VENV)/.dev
	$(BIN)/pytest

test-slow: $(VENV)/.slow
	$(BIN)/pytest -m slow

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: EXTRAS :=
$(VENV)/.dev: EXTRAS := [dev]
$(VENV)/.slow: EXTRAS := [dev,slow]
$(VENV)/.base $(VENV)/.dev $(VENV)/.slow: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".$(EXTRAS)"
	touch $@
