PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python ops/install.py --quiet
PYTEST := $(BIN)/pytest --durations 10

.PHONY: quickstart dev test test-system test-sglang test-sglang-extra test-tinker-oldest sglang-cpu lint docs bubblewrap compiler system-tools

quickstart: .venv/installed
	$(BIN)/asyncrl train arithmetic

dev: .venv/installed-dev

# Many tests spend part of their time waiting, so three of them share two cores.
test: dev bubblewrap
	$(PYTEST) --numprocesses 3 --dist worksteal

test-system: dev system-tools
	$(PYTEST) --numprocesses 3 --dist worksteal -m system --timeout 600

test-sglang: dev sglang-cpu
	$(PYTEST) -m sglang --timeout 600

# The trainer, the embedded engine, every family and quantised models, on the versions that the sglang extra installs.
# That version of huggingface_hub lacks the pytest plugin that ours declares.
test-sglang-extra: dev .venv/sglang-extra/installed
	PYTHONPATH=$(CURDIR)/.venv/sglang-extra $(PYTEST) -p no:huggingface_hub \
		tests/training/test_trainer.py tests/engines/test_embedded.py tests/families/test_conformance.py \
		tests/models/test_quantisation.py

# The Tinker server, built on and called by the oldest SDK that it supports.
test-tinker-oldest: dev .venv/tinker-oldest/installed
	PYTHONPATH=$(CURDIR)/.venv/tinker-oldest $(PYTEST) -m 'not sglang' -k 'not two_ranks' tests/tinker_server

sglang-cpu: .venv-sglang/installed

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed
	$(BIN)/python -m docs.generate

system-tools:
	@for tool in prometheus promtool chromium strace; do command -v $$tool >/dev/null || \
		{ echo "These tests need Prometheus, Chromium and strace, such as from: sudo apt install prometheus chromium strace"; exit 1; }; done

bubblewrap:
	@command -v bwrap >/dev/null || { apt-get update -qq && apt-get install -y -qq bubblewrap; } || \
		{ echo "The tests need bubblewrap. Install it, such as with: sudo apt install bubblewrap"; exit 1; }

# One of reasoning-gym's dependencies is published only as C source.
compiler:
	@command -v cc >/dev/null || { apt-get update -qq && apt-get install -y -qq gcc libc6-dev; } || \
		{ echo "The tests need a C compiler. Install it, such as with: sudo apt install gcc libc6-dev"; exit 1; }

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "asyncrl needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt uv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/uv
	@echo "Installing asyncrl into .venv. torch is a large download."
	$(INSTALL) --python .venv --constraints constraints.txt --editable .
	@touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/uv compiler
	$(INSTALL) --python .venv --constraints constraints.txt --editable '.[dev]'
	@touch $@ .venv/installed

.venv-sglang/installed: ops/sglang-cpu/requirements.txt | $(BIN)/uv
	$(PYTHON) -m venv --clear --without-pip .venv-sglang
	$(INSTALL) --python .venv-sglang --constraints $< torch
	$(INSTALL) --python .venv-sglang --no-deps --only-binary :all: --requirements $<
	@touch $@

# These folders hold other versions of a few packages, which a test target puts first on the path.
.venv/%/installed: ops/%/requirements.txt | $(BIN)/uv
	rm -rf $(@D)
	$(INSTALL) --python .venv --target $(@D) --no-deps --only-binary :all: --requirements $<
	@touch $@
