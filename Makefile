# Each target but `wheels` first makes or updates .venv. It needs Python 3.11 or later and a C++17 compiler with OpenMP.
PYTHON ?= python3
HOST_PYTHON ?= 3.12
BIN := .venv/bin
# Python compiles the few modules that are used when it first imports them.
PIP := $(BIN)/python -m pip install --quiet --no-compile
PYTEST := OMP_WAIT_POLICY=PASSIVE $(BIN)/python -m pytest -n 2 --dist worksteal
NATIVE := $(wildcard csrc/*.h csrc/cpu/* csrc/cuda/*)
TEST_NATIVE := $(wildcard tests/kernels/cuda/*/*.h tests/kernels/cuda/*/*.cpp)

.PHONY: demo test test-slow test-all docs lint format install peers wheels

demo: install
	$(BIN)/gtscale train configs/quickstart.yaml

test: install .venv/tools
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: install .venv/tools
	$(PYTEST) -m slow $(ARGS)

test-all: test test-slow

docs: install .venv/tools
	$(BIN)/mkdocs build --strict

lint: install .venv/tools
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(NATIVE) $(TEST_NATIVE)

format: install .venv/tools
	$(BIN)/python docs/site/hooks.py
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(NATIVE) $(TEST_NATIVE)

install: .venv/gtscale

# For the benchmarks. Later releases of DGL do not import beside this torch.
peers: install .venv/tools
	$(PIP) --no-deps dgl==1.1.3

# What a GPU host with no network needs beside torch and the numerical packages; see docs/gpu-validation.md.
# gtscale's own wheel spares the host a compilation. PYENV_VERSION lets pyenv, if it is in use, find the interpreter.
wheels:
	rm -rf wheels
	PYENV_VERSION=$(HOST_PYTHON) python$(HOST_PYTHON) -m pip download --quiet --only-binary=:all: --dest wheels \
		--requirement requirements-offline.txt
	rm wheels/numpy-*
	@echo "Compiling gtscale's kernels, which takes a few minutes."
	PYENV_VERSION=$(HOST_PYTHON) python$(HOST_PYTHON) -m pip wheel --quiet --no-deps --wheel-dir wheels .
	du -sh wheels

# The build tools stay in .venv, so that build/dev can be used again.
.venv/torch:
	$(PYTHON) -m venv .venv
	$(PIP) $$(grep '^torch==' requirements-dev.txt) scikit-build-core nanobind cmake ninja
	touch $@

.venv/gtscale: .venv/torch pyproject.toml CMakeLists.txt $(wildcard csrc/*.h csrc/cpu/*)
	@echo "Installing gtscale and compiling its kernels, which takes a few minutes the first time."
	$(PIP) --no-build-isolation --config-settings=build-dir=build/dev --editable .
	touch $@

.venv/tools: .venv/torch requirements-dev.txt
	$(PIP) --requirement requirements-dev.txt
	touch $@
