PYTHON ?= python$(shell cat .python-version)
# gensim and img2dataset have no builds for the project's Python.
OLDER_PYTHON ?= python3.11
BIN := .venv/bin
WORKSPACE ?= .
# The test networks are too small to use a second thread. A file's tests share fixtures, so they share a process.
# Without cached bytecode, every subprocess compiles the package again. conftest.py orders the files.
PARALLEL_PYTEST := OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -q --numprocesses auto --maxprocesses 8 \
	--dist loadfile --no-loadscope-reorder

.PHONY: demo test test-fast test-gpu faults scale bench lint manifests

demo: .venv/installed
	$(BIN)/auxbench run demo --workspace demo

test: .venv/installed
	$(PARALLEL_PYTEST)

test-fast: .venv/installed
	$(PARALLEL_PYTEST) -m 'not slow'

test-gpu: .venv/installed
	$(BIN)/pytest -q tests/test_gpu.py

faults: .venv/installed
	FAULT_ROUNDS=12 $(BIN)/pytest -q -s tests/test_faults.py

scale: .venv/installed
	$(BIN)/python -m benchmarks.scale scale

# WORKSPACE has run cifar-quick; docs/speed.md says what else it needs.
bench: .peers/installed
	OLDER_PEERS=$(CURDIR)/.peers/older/bin .peers/bin/python -m benchmarks $(WORKSPACE) $(CASES)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

manifests: .venv/installed
	$(BIN)/python scripts/publish_manifests.py

.venv/installed: setup.cfg
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

# The peers stay out of .venv, as they pin libraries of their own.
.peers/installed: setup.cfg
	$(PYTHON) -m venv .peers
	.peers/bin/pip install --quiet torchvision easyfsl --editable .
	$(OLDER_PYTHON) -m venv .peers/older
	.peers/older/bin/pip install --quiet gensim img2dataset
	touch $@
