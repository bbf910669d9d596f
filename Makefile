BIN := .venv/bin
# Once there is a .venv, it keeps its Python until another is named.
PYTHON ?= $(if $(realpath $(BIN)/python),$(BIN)/python,python3)
GOAL := $(or $(MAKECMDGOALS),install)
INSTALL := $(PYTHON) scripts/install --goal '$(GOAL)'

# The install compiles no bytecode, so Python must be free to keep what it compiles on first import.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install tools clients demo test test-triton lint stubs check-python
.NOTPARALLEL:

install: check-python
	@$(INSTALL) all dev

tools: install
	@$(BIN)/python scripts/install_tools.py

# Other people's clients, for the slow tests in tests/clients. Neither `make test` nor CI installs them.
clients: check-python
	rm -f .tools/clients/installed
	$(PYTHON) -m venv .tools/clients
	.tools/clients/bin/python -m pip install --no-compile -c constraints.txt -r tests/clients/requirements.txt
	cp tests/clients/package.json .tools/clients/
	npm install --prefix .tools/clients --ignore-scripts --no-audit --no-fund
	touch .tools/clients/installed

demo: check-python
	@$(INSTALL) all
	@$(BIN)/loradock demo

# Tests of one file share their servers, so a file stays on one worker. A third worker fills two cores' waits.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n 3 --dist loadfile
TRITON := (interpreter or compiles)

test: tools
	$(PYTEST) -m 'not slow and not $(TRITON)' $(ARGS)

# The Triton kernels without a GPU: run in Triton's interpreter, and compiled for five chips.
test-triton: tools
	$(PYTEST) -m 'not slow and $(TRITON)' $(ARGS)

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	@$(BIN)/python scripts/install_tools.py buf
	PATH="$$PATH:.tools/buf/bin" buf lint
	scripts/check_stubs.sh

stubs: install
	scripts/generate_stubs.sh

check-python:
	@$(PYTHON) -c '' 2>/dev/null || { \
	  echo "'$(PYTHON)' does not run here: install it, or name another Python, 3.11 or newer, with PYTHON=." >&2; exit 1; }
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || { \
	  echo "loradock needs Python 3.11 or newer, and '$(PYTHON)' is $$($(PYTHON) --version 2>&1):" \
	    "name another, as in 'make $(GOAL) PYTHON=python3.12'." >&2; exit 1; }
