PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed

# pyenv's shims hide the releases that are not selected.
python = $(firstword $(wildcard $(shell pyenv root 2>/dev/null)/versions/$(1).*/bin/python) $(1))
PYTHON_oldest ?= $(call python,3.10)
PYTHON_newest ?= $(call python,3.13)
UV_INSTALL = $(VENV)-uv/bin/uv pip install --quiet --python $(@D)
# Runs a command on the simulated GPU where there is no real one.
ON_A_GPU = PYTHONPATH=tests $(BIN)/python -m support.sim_gpu
BENCH = $(BIN)/torchrun --standalone --nproc-per-node 2 benchmarks/run.py $(ARGS)

.PHONY: demo test test-versions test-oldest test-newest gpu-check lint bench bench-sim bench-scale real-run

demo: $(READY)
	$(ON_A_GPU) $(BIN)/python examples/demo.py $(ARGS)

test: $(READY)
	$(BIN)/python -m pytest $(ARGS)

test-versions: test-oldest test-newest

test-oldest test-newest: test-%: $(VENV)-%/.installed
	$(VENV)-$*/bin/python -m pytest $(ARGS)

gpu-check: $(READY)
	$(BIN)/python tests/gpu_check.py $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	PYTHONPATH=tests $(BENCH)

bench-sim: $(READY)
	$(ON_A_GPU) $(BENCH)

bench-scale: $(READY)
	$(BIN)/python benchmarks/scale.py $(ARGS)

real-run: $(READY)
	PYTHONPATH=tests $(BIN)/python benchmarks/real_run.py $(ARGS)

$(READY): pyproject.toml constraints.txt tests/no-deps.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target $(VENV)/no-deps -r tests/no-deps.txt
	touch $@

# uv installs torch's gigabytes in seconds, and links them from its cache.
$(VENV)-%/.installed: pyproject.toml tests/versions/%.txt tests/no-deps.txt
	$(PYTHON) -m venv $(VENV)-uv
	$(VENV)-uv/bin/python -m pip install --quiet uv
	$(VENV)-uv/bin/uv venv --quiet --clear --no-python-downloads --python $(PYTHON_$*) $(@D)
	$(UV_INSTALL) --constraint tests/versions/$*.txt --editable ".[dev]"
	$(UV_INSTALL) --no-deps --target $(@D)/no-deps -r tests/no-deps.txt
	touch $@
