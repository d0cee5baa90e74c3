PYTHON ?= python3
BIN := .venv/bin
# Where .ci/run puts the servers that Debian lacks.
export PATH := $(CURDIR)/.tools/bin:$(PATH)
PIP := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt

EVERYTHING := '.[postgres,s3,server,lightning,ignite,accelerate,transformers,dev]'
# More workers than CI has cores, since many tests wait for a server or a timeout. The groups
# and their order are those of tests/scheduling.py.
PYTEST := -m pytest --numprocesses 3 --dist loadgroup --no-loadscope-reorder $(TESTS)
OLDEST := .tools/oldest
OLDEST_PIP := $(OLDEST)/bin/python -m pip install --disable-pip-version-check
THEIRS := torch numpy pandas sqlalchemy h5py pillow safetensors

.PHONY: install demo test test-gpu test-oldest lint stress bench

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	@echo "Installing into .venv. The first time takes a few minutes."
	$(PYTHON) -m venv .venv
	$(PIP) --editable $(EVERYTHING)
	@touch $@

demo: install
	$(BIN)/tensorkeep demo

test: install
	$(BIN)/python $(PYTEST)

# With the Python of a GPU's host, which needs only torch and the light install's libraries.
test-gpu: export PYTHONPATH := $(CURDIR)/registry:$(CURDIR)/migrations$(PYTHONPATH:%=:%)
test-gpu:
	$(PYTHON) -c 'import torch; torch.cuda.init()'
	$(PYTHON) -m unittest --verbose tests.gpu.test_cuda tests.gpu.test_frameworks
	$(PYTHON) -m benchmarks.gpu

# Every library at its lower bound. conda-forge has that torch without CUDA.
$(OLDEST)/installed: pyproject.toml
	rm -rf $(OLDEST)
	micromamba create --quiet --yes --prefix $(CURDIR)/$(OLDEST) --channel conda-forge \
		python=3.11 pip pytorch-cpu=2.5.1 numpy=1.26.4
	grep -oE '"[a-z][][a-z0-9-]*>=[0-9.]+"' pyproject.toml \
		| sed -E 's/"|\[.*\]//g; s/>=/==/; /^hatchling/d' > $(OLDEST)/constraints.txt
	$(OLDEST_PIP) --quiet --constraint $(OLDEST)/constraints.txt $(THEIRS)
	$(OLDEST_PIP) --dry-run '.[postgres,s3,server]' ./skinny > $(OLDEST)/plan.txt
	@echo "Checking that a plain install replaces none of: $(THEIRS)"
	@! grep '^Would install' $(OLDEST)/plan.txt | grep -io $(THEIRS:%=-e ' %-[0-9][0-9.]*')
	$(OLDEST_PIP) --quiet --constraint $(OLDEST)/constraints.txt --editable $(EVERYTHING)
	@touch $@

test-oldest: $(OLDEST)/installed
	$(OLDEST)/bin/python $(PYTEST)

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

stress: install
	TENSORKEEP_STRESS=20 $(BIN)/pytest --numprocesses 3 --dist worksteal --timeout 0 \
		-raP --show-capture stdout tests/test_wheel.py tests/transfer/test_copy_faults.py \
		tests/maintenance/test_drafts.py tests/faults

bench: install
	$(PIP) --editable '.[bench]'
	$(BIN)/python -m benchmarks
	$(BIN)/python -m benchmarks.job
	$(BIN)/python -m benchmarks.scale
	$(BIN)/python -m benchmarks.age
	$(BIN)/python -m benchmarks.long_run
	$(BIN)/python -m benchmarks.finding
	$(BIN)/python -m benchmarks.dashboard
	$(BIN)/python -m benchmarks.deployment
	$(BIN)/python -m benchmarks.gate
	$(BIN)/python -m benchmarks.s3
	$(BIN)/python -m benchmarks.remote
	$(BIN)/python -m benchmarks.wire
	$(BIN)/python -m benchmarks.distributed
