PYTHON ?= python3
BIN := .venv/bin
# Where .ci/run puts the servers that Debian lacks.
export PATH := $(CURDIR)/.tools/bin:$(PATH)
PIP := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt

.PHONY: install demo test lint stress bench

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	@echo "Installing into .venv. The first time takes a few minutes."
	$(PYTHON) -m venv .venv
	$(PIP) --editable '.[postgres,s3,server,lightning,transformers,dev]'
	@touch $@

demo: install
	$(BIN)/tensorkeep demo

test: install
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

stress: install
	TENSORKEEP_STRESS=20 $(BIN)/pytest tests/faults --capture no --timeout 0

bench: install
	$(PIP) --editable '.[bench]'
	$(BIN)/python -m benchmarks
	$(BIN)/python -m benchmarks.scale
	$(BIN)/python -m benchmarks.finding
	$(BIN)/python -m benchmarks.dashboard
	$(BIN)/python -m benchmarks.deployment
	$(BIN)/python -m benchmarks.remote
	$(BIN)/python -m benchmarks.wire
	$(BIN)/python -m benchmarks.distributed
