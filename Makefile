PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup demo test test-slurm lint

setup: .venv/.installed

.venv/.installed: requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements.txt
	touch $@

.venv/.installed-dev: requirements-dev.txt .venv/.installed
	$(BIN)/pip install --quiet -r requirements.txt -r requirements-dev.txt
	$(BIN)/pip install --quiet --no-deps timm==1.1.0  # its torchvision breaks beside CPU PyTorch
	touch $@

demo: .venv/.installed
	$(BIN)/python launch.py --config=demo --workdir=runs/demo
	$(BIN)/python launch.py evaluate --workdir=runs/demo

test: .venv/.installed-dev
	$(BIN)/python -m pytest --numprocesses=2 --dist=loadfile

test-slurm: .venv/.installed-dev
	unshare --net --uts --pid --fork --mount-proc --kill-child $(BIN)/python -m pytest -m slurm tests/test_slurm.py

lint: .venv/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
