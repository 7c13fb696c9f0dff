# make sweep ARGS='models=[resnet50] precisions=[int8]'
PYTHON ?= $(shell command -v python3.11 || echo python3)
VENV := .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: sweep test test-quick lint venv

sweep: $(INSTALLED)
	@set -f; $(BIN)/bitsweep run $(ARGS)

# Three workers keep two cores busy, as the tests on Slurm and RPC mostly wait.
test: $(INSTALLED)
	$(BIN)/pytest --numprocesses 3 --dist loadgroup

# The tests of each package that compile little.
QUICK := $(addprefix tests/, cli data graph/test_rewriting.py report results seams support sweep \
	targets tasks measure/test_measure.py models/test_export.py \
	compiler/passes/test_passes.py::test_every_pass_list_gives_the_same_answers \
	cuda/test_verification.py::test_only_a_residual_connection_keeps_its_floats_beside_its_halves \
	quantize/test_quantizer.py baselines/test_runners.py tuning/test_search.py \
	tuning/test_kept_records.py)

test-quick: $(INSTALLED)
	$(BIN)/pytest --numprocesses 2 --dist loadgroup $(QUICK)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PATH="$(abspath $(BIN)):$$PATH" snakefmt --check Snakefile workflow/rules
	$(BIN)/snakemake --lint
	$(BIN)/lint-imports

venv: $(INSTALLED)

$(INSTALLED): envs/requirements.txt pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("bitsweep needs Python 3.11: make PYTHON=/path/to/python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --requirement envs/requirements.txt
	$(BIN)/pip install --quiet --no-deps --editable .
	$(BIN)/python -m compileall -q src
	touch $@
