# Every target does its own set-up, given Python 3.11 to 3.14 with its headers, and a C++ compiler.
PYTHON ?= $(or $(wildcard .venv/bin/python),python3)
BIN := .venv/bin
IDENTITY := import sys; print(sys.base_prefix, *sys.version_info[:2])
PYTEST := $(BIN)/pytest --numprocesses auto --dist loadgroup --no-loadscope-reorder

.PHONY: report lab test-fast test test-all lint record notebooks setup setup-real-stacks

report: setup
	$(BIN)/fxlab report $(ARGS)

lab: setup
	$(BIN)/fxlab lab $(ARGS)

test-fast: setup
	$(PYTEST) -m fast $(ARGS)

test: setup
	$(PYTEST) $(ARGS)

test-all: setup-real-stacks
	$(PYTEST) -m "" $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

record: setup
	$(BIN)/python -m fxlab.experiment.recorder $(ARGS)

notebooks: setup
	$(BIN)/python -m fxlab.report.refresh $(ARGS)

# Naming another interpreter makes .venv again. Naming none keeps the one that it has.
ifneq ($(shell $(PYTHON) -c '$(IDENTITY)'),$(shell cat .venv/installed 2>/dev/null))
.PHONY: .venv/installed
endif

setup: .venv/installed

setup-real-stacks: setup
	$(BIN)/uv pip install --quiet --python $(BIN)/python --constraint constraints.txt --editable '.[dev,real-stacks]'

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 15))' 2>/dev/null || \
		{ echo "The pinned torch needs Python 3.11 to 3.14, and '$(PYTHON)' is not that. Try: make PYTHON=python3.12" >&2; exit 1; }
	@command -v $(firstword $(CXX)) >/dev/null || \
		{ echo "torch.compile needs a C++ compiler, and '$(CXX)' is not on PATH. Install g++, or set CXX." >&2; exit 1; }
	@$(PYTHON) -c 'import os, sysconfig; os.stat(sysconfig.get_path("include") + "/Python.h")' 2>/dev/null || \
		{ echo "torch.compile needs Python's headers, and '$(PYTHON)' has no Python.h. Install python3-dev or python3-devel." >&2; exit 1; }
	[ "$$($(PYTHON) -c '$(IDENTITY)')" = "$$($(BIN)/python -c '$(IDENTITY)' 2>/dev/null)" ] || $(PYTHON) -m venv --clear .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode --constraint constraints.txt --editable '.[dev]'
	$(BIN)/python -c '$(IDENTITY)' > $@
