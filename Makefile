# `make run` trains, `make test` runs the tests and `make lint` the static checks. Each sets up .venv by itself.
# Pass flags through ARGS: make run ARGS="--steps 100". JOBS is the number of test processes.

VENV ?= .venv
PYTHON ?= $(shell for python in python3.12 python3 python3.13 python3.14 python; do \
	$$python -c 'import sys; sys.exit(sys.version_info < (3, 12))' 2>/dev/null && echo $$python && break; done)
JOBS ?= 2
CUDA = $(shell nvidia-smi --list-gpus 2>/dev/null | grep -q '^GPU' && echo cuda)
INSTALL = $(VENV)/bin/python -m pip install --disable-pip-version-check --quiet

.PHONY: run test lint

run: $(VENV)/installed
	$(VENV)/bin/python run.py $(ARGS)

# Without this, the first test process would take most of a GPU's memory.
test: export XLA_PYTHON_CLIENT_PREALLOCATE = false
# The tests start many processes, which would otherwise each compile JAX's modules again.
test: export PYTHONDONTWRITEBYTECODE =
test: $(VENV)/installed-dev
	$(VENV)/bin/python -m pytest -n $(JOBS) --dist loadfile $(ARGS)

lint: $(VENV)/installed-dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

$(VENV)/installed: pyproject.toml | $(VENV)/bin/pip
	@echo "Installing into $(VENV). The first time takes a minute or two."
	$(INSTALL) -e ".$(CUDA:%=[%])"
	@touch $@

# Compiling every module to bytecode would take longer than installing them, and the tests import few.
$(VENV)/installed-dev: pyproject.toml | $(VENV)/bin/pip
	@echo "Installing into $(VENV), with the test tools. The first time takes a minute or two."
	$(INSTALL) --no-compile -e ".[$(CUDA:%=%,)dev]"
	@touch $(VENV)/installed $@

$(VENV)/bin/pip:
	@"$(PYTHON)" -c 'import sys; sys.exit(sys.version_info < (3, 12))' 2>/dev/null || { \
		echo "error: HYDRA needs Python 3.12 or newer, and none was found. Install one (for example with" \
			"'pyenv install 3.12' or 'uv python install 3.12'), or name it: make PYTHON=/path/to/python3.12" >&2; \
		exit 1; }
	"$(PYTHON)" -m venv $(VENV)
