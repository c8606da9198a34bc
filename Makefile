PYTHON ?= python3
BIN := .venv/bin
QUIET := --quiet --disable-pip-version-check
INSTALL := $(BIN)/pip install $(QUIET) --constraint constraints.txt
PYTEST := $(BIN)/pytest --durations 10 --numprocesses

.PHONY: quickstart test test-system test-sglang sglang-cpu lint docs bubblewrap observers

quickstart: .venv/installed
	$(BIN)/asyncrl train arithmetic

test: .venv/installed-dev bubblewrap
	$(PYTEST) 2 --dist worksteal

test-system: .venv/installed-dev observers
	$(PYTEST) 3 --dist worksteal -m system --timeout 600

test-sglang: .venv/installed-dev sglang-cpu
	$(PYTEST) 2 --dist loadfile -m sglang --timeout 600

sglang-cpu: .venv-sglang/installed

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed
	$(BIN)/python -m docs.generate

observers:
	@type prometheus promtool chromium >/dev/null 2>&1 || \
		{ echo "These tests need Prometheus and Chromium, such as from: sudo apt install prometheus chromium"; exit 1; }

bubblewrap:
	@command -v bwrap >/dev/null || { apt-get update -qq && apt-get install -y -qq bubblewrap; } || \
		{ echo "The tests need bubblewrap. Install it, such as with: sudo apt install bubblewrap"; exit 1; }

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "asyncrl needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing asyncrl into .venv. torch is a large download."
	$(INSTALL) --editable .
	@touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable '.[dev]'
	@touch $@ .venv/installed

.venv-sglang/installed: ops/sglang-cpu/requirements.txt
	$(PYTHON) -m venv --clear .venv-sglang
	.venv-sglang/bin/pip install $(QUIET) --constraint $< torch
	.venv-sglang/bin/pip install $(QUIET) --no-deps --only-binary :all: --requirement $<
	@touch $@
