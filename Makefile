PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed

# pyenv's shims hide the releases that are not selected.
python = $(firstword $(wildcard $(shell pyenv root 2>/dev/null)/versions/$(1).*/bin/python) $(1))
PYTHON_oldest ?= $(call python,3.10)
PYTHON_newest ?= $(call python,3.13)
UV = $(VENV)-uv/bin/uv
UV_INSTALL = $(UV) pip install --quiet --python $(@D)
# Runs a command on the simulated GPU where there is no real one.
ON_A_GPU = PYTHONPATH=tests $(BIN)/python -m support.sim_gpu
BENCH = $(BIN)/torchrun --standalone --nproc-per-node 2 benchmarks/run.py $(ARGS)

# Each worker has up to four ranks at work, and its own pool of them. 0 runs tests in pytest itself.
WORKERS ?= 2
PYTEST = -m pytest --numprocesses $(WORKERS) --dist worksteal

.PHONY: demo test test-slow test-all test-versions test-oldest test-newest test-latest
.PHONY: gpu-check lint bench bench-sim bench-scale real-run

demo: $(READY)
	$(ON_A_GPU) $(BIN)/python examples/demo.py $(ARGS)

test: $(READY)
	$(BIN)/python $(PYTEST) -m "not slow and not system" $(ARGS)

test-slow: $(READY)
	$(BIN)/python $(PYTEST) -m "slow and not exhaustive and not system" $(ARGS)

test-all: $(READY)
	$(BIN)/python $(PYTEST) $(ARGS)

test-versions: test-oldest test-newest

test-oldest test-newest: test-%: $(VENV)-%/.installed
	$(VENV)-$*/bin/python $(PYTEST) $(ARGS)

# Each run installs anew whatever has been released since. Only tests/no-deps.txt stays pinned,
# because the stand-ins that run those libraries on the CPU are written for those releases.
test-latest: $(VENV)-uv/.installed
	$(UV) venv --quiet --clear --no-python-downloads --python $(PYTHON_newest) $(VENV)-latest
	$(UV) pip install --python $(VENV)-latest --upgrade --editable ".[dev]"
	$(UV) pip install --python $(VENV)-latest --no-deps --target $(VENV)-latest/no-deps -r tests/no-deps.txt
	$(VENV)-latest/bin/python $(PYTEST) $(ARGS)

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

$(READY): pyproject.toml constraints.txt tests/no-deps.txt tests/triton.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target $(VENV)/no-deps -r tests/no-deps.txt
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target $(VENV)/no-deps-triton -r tests/triton.txt
	touch $@

# uv installs torch's gigabytes in seconds, and links them from its cache. That torch is a CUDA
# build, which brings its own Triton.
$(VENV)-uv/.installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet uv
	touch $@

$(VENV)-%/.installed: pyproject.toml tests/versions/%.txt tests/no-deps.txt | $(VENV)-uv/.installed
	$(UV) venv --quiet --clear --no-python-downloads --python $(PYTHON_$*) $(@D)
	$(UV_INSTALL) --constraint tests/versions/$*.txt --editable ".[dev]"
	$(UV_INSTALL) --no-deps --target $(@D)/no-deps -r tests/no-deps.txt
	touch $@
