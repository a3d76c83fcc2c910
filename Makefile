PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# uv is much faster where there is one.
INSTALL := $(if $(shell command -v uv),uv pip install --python $(BIN)/python,$(BIN)/python -m pip install) --quiet
install-compiler = $(INSTALL) --no-deps --target $(VENV)/compilers $$(PYTHONPATH=tests $(BIN)/python -m support.compilers $(1))
BENCHMARKS := $(filter-out %/cuda_events.py %/harness.py %/recordings.py,$(wildcard benchmarks/*.py))
# Which tests `make test` runs, as a pytest expression of marks. Empty is all of them.
MARKS ?= not long
QUICK := tests/processing tests/report/terminal tests/report/dashboard/test_views.py

.PHONY: demo quick test test-oldest gpu-compiler compilers corpus lint bench frontend frontend-types check-frontend

demo: $(VENV)/.installed
	$(BIN)/nnxprof demo $(ARGS)

test: $(VENV)/.installed-dev
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder -m "$(MARKS)" $(ARGS)

quick: $(VENV)/.installed-dev
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile $(QUICK) $(ARGS)

# In an environment of its own, which has the oldest releases that pyproject.toml allows.
test-oldest:
	$(MAKE) test VENV=.venv-oldest PINS="jax==0.8.0 jaxlib==0.8.0 flax==0.12.0" ARGS="tests/capture $(ARGS)"

# XLA's GPU compiler and libtpu, 1 GB in all. They are kept off the path, where JAX would load them.
gpu-compiler: $(VENV)/.installed-gpu-compiler
compilers: gpu-compiler $(VENV)/.installed-tpu-compiler

corpus: compilers
	PYTHONPATH=tests $(BIN)/python -m support.corpus $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.installed-dev
	@set -e; for benchmark in $(BENCHMARKS); do echo "== $$benchmark"; $(BIN)/python $$benchmark; done

frontend: frontend/node_modules/.package-lock.json
	cd frontend && npm run build

frontend-types: $(VENV)/.installed
	$(BIN)/python frontend/generate.py > frontend/src/data/generated.ts

check-frontend: frontend
	cd frontend && npm run check
	@test -z "$$(git status --porcelain report/static)" || \
		{ echo "The committed bundle differs from its source. Commit report/static."; exit 1; }

frontend/node_modules/.package-lock.json: frontend/package-lock.json
	cd frontend && npm ci --no-audit --no-fund

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("nnxprof needs Python 3.11 or later. Name one, as in: make demo PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV) || { rm -f $@; exit 1; }

$(VENV)/.installed: pyproject.toml setup.py | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml setup.py | $(BIN)/python
	$(INSTALL) --editable '.[test,lint]' $(PINS)
	touch $@ $(VENV)/.installed

$(VENV)/.installed-gpu-compiler: $(VENV)/.installed-dev
	rm -rf $(VENV)/compilers
	$(call install-compiler,gpu)
	touch $@

$(VENV)/.installed-tpu-compiler: $(VENV)/.installed-gpu-compiler
	$(call install-compiler,tpu)
	touch $@
