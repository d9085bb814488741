# Every target first sets up .venv with the tested versions, and builds the C++ kernels into it.
PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: serve test lint install

serve: install
	$(BIN)/forerun serve $(MODEL) $(FLAGS)

test: install
	$(BIN)/python -m pytest $(FLAGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt setup.py $(shell find kernels/cpu/csrc -type f)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt torch
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@
