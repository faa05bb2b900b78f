# Every target does its own set-up, given Python 3.11+ and a C++ compiler.
PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadgroup --no-loadscope-reorder

.PHONY: report lab test-fast test test-all lint record notebooks setup

report: setup
	$(BIN)/fxlab report $(ARGS)

lab: setup
	$(BIN)/fxlab lab $(ARGS)

test-fast: setup
	$(PYTEST) -m fast $(ARGS)

test: setup
	$(PYTEST) $(ARGS)

test-all: setup
	$(PYTEST) --everything $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

record: setup
	$(BIN)/python -m fxlab.experiment.recorder $(ARGS)

notebooks: setup
	$(BIN)/python -m fxlab.report.refresh $(ARGS)

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || \
		{ echo "fxlab needs Python 3.11 or later, and '$(PYTHON)' is not that. Try: make PYTHON=python3.12" >&2; exit 1; }
	@command -v $(firstword $(CXX)) >/dev/null || \
		{ echo "torch.compile needs a C++ compiler, and '$(CXX)' is not on PATH. Install g++, or set CXX." >&2; exit 1; }
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode --constraint constraints.txt --editable '.[dev]'
	touch $@
