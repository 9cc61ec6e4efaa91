PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test bench

demo: .venv/installed
	$(BIN)/lmcore demo

test: .venv/installed-for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadgroup --no-loadscope-reorder

bench: .venv/installed
	$(BIN)/python benchmarks/prepare.py
	$(BIN)/python benchmarks/idle.py

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "lmcore needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing lmcore into .venv, which takes a few minutes the first time."
	$(INSTALL) --editable .
	touch $@

.venv/installed-for-tests: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing lmcore, its extras and the test tools into .venv."
	$(INSTALL) --editable '.[tf,s3,dask,tensorboard,dev]'
	touch $@ .venv/installed
