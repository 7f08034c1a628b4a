# `make run` trains, `make test` runs the tests, `make quick` a subset of them, and `make lint` the static checks.
# Each sets up .venv by itself. Pass flags through ARGS: make run ARGS="--steps 100". JOBS counts the test processes.

VENV ?= .venv
PYTHON ?= $(shell for python in python3.12 python3 python3.13 python3.14 python; do \
	$$python -c 'import sys; sys.exit(sys.version_info < (3, 12))' 2>/dev/null && echo $$python && break; done)
JOBS ?= 2
# The transformers export is tested in a second environment, with neither HYDRA nor JAX. TORCH= skips those tests.
TORCH ?= $(VENV)/torch
# The machine's own Python, whatever .python-version says, since that one is the likeliest to have PyTorch's wheel at hand.
TORCH_PYTHON ?= $(or $(shell cd / && python3 -c 'import sys; sys.version_info < (3, 10) or print(sys.executable)'),$(PYTHON))
# The extra for the first GPU, if there is one. CUDA 13 needs driver 580 and a card from Turing on.
CUDA = $(shell nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null | \
	awk -F, '/^[0-9]/ { print ($$1 + 0 >= 580 && $$2 + 0 >= 7.5 ? "cuda" : "cuda12"); exit }')
INSTALL = $(VENV)/bin/python -m pip install --disable-pip-version-check --quiet

# Something of every package, a whole training run included, in about two minutes on two cores.
QUICK = $(addprefix tests/, base cli config/test_config.py data/test_data_corpus.py data/test_data_dataset.py \
	data/test_data_readers.py kernels/mamba3/test_scan_interface.py htm/test_spatial_pooler.py \
	model/test_golden_model.py model/test_language_model.py runtime/test_compile_cache.py storage/test_exports.py \
	inference/test_generation.py reporting/test_metrics.py training/test_optimizer.py \
	training/test_training_run.py::test_a_run_learns_and_leaves_its_files test_docs.py test_import_direction.py)

.PHONY: run test quick lint notebooks

run: $(VENV)/installed
	$(VENV)/bin/python run.py $(ARGS)

# Without this, the first test process would take most of a GPU's memory.
test: export XLA_PYTHON_CLIENT_PREALLOCATE = false
# The tests start many processes, which would otherwise each compile JAX's modules again.
test: export PYTHONDONTWRITEBYTECODE =
test: export HYDRA_TORCH = $(abspath $(TORCH))
test: $(VENV)/installed-dev $(TORCH:%=%/installed)
	$(VENV)/bin/python -m pytest -n $(JOBS) --dist loadfile $(ARGS)

quick:
	JAX_DISABLE_MOST_OPTIMIZATIONS=1 $(MAKE) test TORCH= ARGS="$(QUICK) $(ARGS)"

lint: $(VENV)/installed-dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

# Runs the notebooks, and stores their outputs in them.
notebooks: $(VENV)/installed-dev
	$(VENV)/bin/python notebooks/refresh.py $(ARGS)

$(VENV)/installed: pyproject.toml | $(VENV)/bin/pip
	@echo "Installing into $(VENV). The first time takes a minute or two."
	$(INSTALL) -e ".$(CUDA:%=[%])"
	@touch $@

# Compiling every module to bytecode would take longer than installing them, and the tests import few.
$(VENV)/installed-dev: pyproject.toml | $(VENV)/bin/pip
	@echo "Installing into $(VENV), with the test tools. The first time takes a minute or two."
	$(INSTALL) --no-compile -e ".[$(CUDA:%=%,)dev]"
	@touch $(VENV)/installed $@

$(TORCH)/installed:
	@echo "Installing PyTorch and transformers into $(TORCH). A CUDA build of PyTorch takes several GB: TORCH= skips it."
	"$(TORCH_PYTHON)" -m venv $(TORCH)
	$(TORCH)/bin/python -m pip install --disable-pip-version-check --quiet --no-compile torch==2.13.0 "transformers>=5,<6"
	@touch $@

# The pip that comes with Python 3.12 takes minutes to find versions of the test tools that fit together.
$(VENV)/bin/pip:
	@"$(PYTHON)" -c 'import sys; sys.exit(sys.version_info < (3, 12))' 2>/dev/null || { \
		echo "error: HYDRA needs Python 3.12 or newer, and none was found. Install one (for example with" \
			"'pyenv install 3.12' or 'uv python install 3.12'), or name it: make PYTHON=/path/to/python3.12" >&2; \
		exit 1; }
	"$(PYTHON)" -m venv --upgrade-deps $(VENV)
