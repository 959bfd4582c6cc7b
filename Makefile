PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test lint bench acceptance lock

run: .venv/installed
	$(BIN)/snakemake infer_ptychonn

# The tests start hundreds of interpreters, which would each compile the source where
# PYTHONDONTWRITEBYTECODE is set.
test: .venv/installed-dev
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest --numprocesses 2 --dist worksteal

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/snakefmt --check Snakefile rules
	$(BIN)/snakemake --lint

bench: .venv/installed-dev
	$(BIN)/python -m benchmarks.dry_run
	$(BIN)/python -m benchmarks.large_store
	$(BIN)/python -m benchmarks.resize
	$(BIN)/python -m benchmarks.upsample
	$(BIN)/python -m benchmarks.latency
	$(BIN)/python -m benchmarks.checkpoints
	$(BIN)/python -m benchmarks.shards
	$(BIN)/python -m benchmarks.loader
	$(BIN)/python -m benchmarks.preload
	$(BIN)/python -m benchmarks.loader_peers
	$(BIN)/python -m benchmarks.resume

# ONLY="siemens_star conda" picks some of the runs.
acceptance: .venv/installed-dev
	$(BIN)/python -m benchmarks.acceptance $(ONLY)

# The lock names a torch release and no build of it, so that a GPU user gets CUDA.
lock: .venv/installed-dev
	$(BIN)/python -m pip freeze --exclude-editable | sed 's/+.*//' > requirements.lock

$(BIN)/python:
	$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("longhaul needs Python 3.11 or later. Try: make run PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml requirements.lock | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint requirements.lock --editable .
	touch $@

.venv/installed-dev: pyproject.toml requirements.lock | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint requirements.lock --editable '.[dev]'
	touch $@ .venv/installed
