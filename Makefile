# Each target sets up what it needs in .venv. ARGS goes to the target's command.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: install demo test test-slow test-cluster lint format bench bench-cluster

install: $(VENV)/.installed

demo: $(VENV)/.installed
	$(BIN)/python examples/sums/demo.py $(ARGS)

test: lint
	$(BIN)/python -m pytest $(ARGS)

test-slow: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -m slow $(ARGS)

test-cluster: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -m cluster $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

format: $(VENV)/.installed-dev
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

bench: $(VENV)/.installed-bench
	$(BIN)/python benchmarks/compare.py $(ARGS)

bench-cluster: $(VENV)/.installed-dev
	$(BIN)/python benchmarks/cluster.py $(ARGS)

$(VENV)/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("baton needs Python 3.11 or later: make PYTHON=python3.11 ...")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet 'pip>=25.1'
	$(INSTALL) --editable .
	touch $@

$(VENV)/.installed-%: $(VENV)/.installed
	$(INSTALL) --group $*
	touch $@
