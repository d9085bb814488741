# Every target first sets up .venv with the tested versions, and builds the C++ kernels into it.
PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
BIN := .venv/bin
INSTALLED := .venv/installed
SANITIZED := build/sanitize
EMULATED := build/emulate
JOBS ?= 1

.PHONY: serve test lint sanitize emulate check-installs install

serve: install
	$(BIN)/forerun serve $(MODEL) $(FLAGS)

# Two files at a time, in order, so that the slow ones with live servers come first.
test: install
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder $(FLAGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Python itself is not built with the sanitizers, so their runtime has to be loaded first. Two tests are left out, since
# they measure the mapped pages that this build replaces.
sanitize: $(SANITIZED)/built
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0 UBSAN_OPTIONS=print_stacktrace=1 \
	$(BIN)/python -m pytest --noconftest -p tests.kernels.conftest -o pythonpath='$(SANITIZED) . kernels' --capture=sys \
		tests/kernels/sanitize/check_sanitizers.py tests/kernels/test_*.py tests/engine/ranks/test_groups.py \
		-k 'not ([reference or gloo or commits_no_memory or returns_its_memory)' $(FLAGS)

$(SANITIZED)/built: $(INSTALLED) tests/kernels/sanitize/pages.cpp
	FORERUN_SANITIZE=1 $(BIN)/python setup.py --quiet build_ext --parallel $(JOBS) \
		--build-lib $(@D) --build-temp $(@D)/objects
	touch $@

# faulthandler would take the signal by which AMX's instructions are emulated.
emulate: $(EMULATED)/built
	$(BIN)/python -m pytest --noconftest -p tests.kernels.conftest -p no:faulthandler -o pythonpath='$(EMULATED) . kernels' \
		tests/kernels/emulate/check_emulation.py tests/kernels/test_*.py \
		-k 'not (reference- or [reference or avx2 or portable or amx_twin)' $(FLAGS)

$(EMULATED)/built: $(INSTALLED) $(wildcard tests/kernels/emulate/*.h tests/kernels/emulate/*.cpp)
	FORERUN_EMULATE=1 $(BIN)/python setup.py --quiet build_ext --parallel $(JOBS) \
		--build-lib $(@D) --build-temp $(@D)/objects
	touch $@

check-installs: install
	$(BIN)/python -m tests.installs $(FLAGS)

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt setup.py $(shell find kernels/forerun_kernels/cpu/csrc -type f)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt torch
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@
