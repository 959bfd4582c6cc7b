PYTHON ?= python3
BIN := .venv/bin

.PHONY: run check test lint gpu-check bench acceptance lock lower-bounds lower-bounds-venv

run: .venv/installed
	$(BIN)/snakemake infer_ptychonn

# The tests start hundreds of interpreters, which would each compile the source where
# PYTHONDONTWRITEBYTECODE is set. An idle thread that spins would take a core from the other worker.
PYTEST = $(BIN)/python -m compileall -q src && \
	OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 2 --dist worksteal \
	-o faulthandler_timeout=400 -o faulthandler_exit_on_timeout=true

# tests/slow.py says which tests this leaves out.
check: lint
	$(PYTEST) -m 'not slow' --durations 5

test: .venv/installed-dev
	$(PYTEST)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/snakefmt --check Snakefile rules
	$(BIN)/snakemake --lint

# docs/gpus.md says what it checks.
gpu-check: .venv/installed
	$(BIN)/python -m benchmarks.gpu_check

BENCHMARKS := time_to_match networks precision busy fast_preset waiting dry_run large_store scaling \
	solvers crystal_solving resize upsample latency checkpoints shards loader preload loader_peers resume \
	watch cold_cache quality

# ONLY="networks loader" picks some. One that misses its target does not stop the others.
bench: .venv/installed-dev
	$(BIN)/python -m compileall -q src
	@missed=; for name in $(or $(ONLY),$(BENCHMARKS)); do \
		echo "== $$name"; $(BIN)/python -m benchmarks.$$name || missed="$$missed $$name"; \
	done; [ -z "$$missed" ] || { echo "Missed a target, or failed:$$missed"; exit 1; }

# ONLY="siemens_star conda" picks some of the runs.
acceptance: .venv/installed-dev
	$(BIN)/python -m benchmarks.acceptance $(ONLY)

LOWER_VENV ?= build/lower-bounds

lower-bounds: BIN := $(LOWER_VENV)/bin
lower-bounds: lower-bounds-venv
	$(BIN)/python -c 'import adlfs, gcsfs'
	$(PYTEST)

# Each `>=` in pyproject.toml becomes `==`. Hypothesis is held, since its examples vary by release.
lower-bounds-venv:
	test -e $(LOWER_VENV)/bin/uv || { $(PYTHON) -m venv $(LOWER_VENV) && $(LOWER_VENV)/bin/pip install --quiet uv; }
	grep -oE '[A-Za-z0-9_.-]+>=[0-9.]+' pyproject.toml | sed 's/>=/==/' > $(LOWER_VENV)/constraints.txt
	grep '^hypothesis==' requirements.lock >> $(LOWER_VENV)/constraints.txt
	$(LOWER_VENV)/bin/uv pip install --quiet --compile-bytecode --python $(LOWER_VENV) \
		--constraints $(LOWER_VENV)/constraints.txt --requirements pyproject.toml --all-extras --editable .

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
