PYTHON ?= python3
VENV ?= .venv
LOWEST_VENV ?= .venv-lowest
# The release that the figures in docs/ were measured with. TORCH=torch takes the newest.
TORCH ?= torch==2.13.0
BIN := $(abspath $(VENV))/bin
PIP_INSTALL = $(BIN)/python -m pip install --quiet
# One thread for each test process: several pools of spinning threads would fight over the cores.
PYTEST = OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal

.PHONY: install test test-published test-all test-lowest lint resolve demo bench reference faults cuda-check gpu-check

install: $(VENV)/installed

# A torch that is there already stays: it may be the one build that suits the card.
$(VENV)/has-torch:
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -c 'import torch' 2>/dev/null || $(PIP_INSTALL) '$(TORCH)'
	touch $@

$(VENV)/has-lmcli: pyproject.toml | $(VENV)/has-torch
	$(PIP_INSTALL) -e .
	touch $@

$(VENV)/installed: pyproject.toml | $(VENV)/has-torch
	$(PIP_INSTALL) -e '.[dev]'
	touch $(VENV)/has-lmcli $@

# No GPU, hub or data sets needed.
test: install
	$(PYTEST) -m 'not hub'

# The quickest tests of published checkpoints.
test-published: install
	$(PYTEST) --hub -m 'hub and not slow' -k 'MiniLM or quick'

test-all: install
	$(PYTEST) --hub --slow

# transformers 5.3 is the last oracle that admits these floors. Its XLM-RoBERTa for multiple choice lacks a pooler.
test-lowest: BIN := $(abspath $(LOWEST_VENV))/bin
test-lowest:
	$(PYTHON) -m venv $(LOWEST_VENV)
	floors=$$($(PYTHON) -m tests.requirements floors) && $(PIP_INSTALL) -e '.[dev]' $$floors transformers==5.3.0
	$(PYTEST) -m 'not hub' -k 'not xlm-roberta-choice'

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Asks the package index, and installs nothing.
resolve: install
	$(BIN)/python -m tests.requirements resolve '$(TORCH)'

demo: export PATH := $(BIN):$(PATH)
demo: export LMCLI_DIR := runs
demo: $(VENV)/has-lmcli
	$(BIN)/lmcli sample demo
	cd demo && lmcli tokenize-train corpus.txt --vocab 30000
	cd demo && lmcli pretrain mlm
	cd demo && lmcli predict --text 'The for statement iterates over the items of a [MASK].' --top 3
	cd demo && lmcli finetune classify data/reviews
	cd demo && lmcli eval
	cd demo && lmcli predict --text 'A wonderful film, and I loved the ending.'
	cd demo && lmcli finetune ner data/conll
	cd demo && lmcli eval
	cd demo && lmcli predict --text 'Last week Nora Quist flew to Lisbon.'

# About four hours. Some of it: make bench ONLY='mlm-step predict'
bench: install
	$(PIP_INSTALL) -e '.[bench]'
	$(BIN)/python -m tests.benchmarks $(ONLY)

reference: install
	$(BIN)/python -m tests.reference

faults: install
	$(BIN)/python -m tests.faults --kills 30

# Needs a CUDA build of torch and no card; one that is there is hidden.
cuda-check: install
	CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 $(BIN)/pytest tests/cuda_check/checks.py

# Installs nothing: it runs this checkout with the Python that has the machine's own torch.
gpu-check:
	$(PYTHON) -m tests.gpu_check $(PARTS)
