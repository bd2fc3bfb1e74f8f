MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PYTHON ?= python3
TORCH ?= $(if $(shell command -v nvidia-smi)$(wildcard /dev/nvidiactl),cuda,cpu)
BIN := .venv/bin

.PHONY: install install-dev run test lint

run: install
	@exec $(BIN)/python manage.py serve --model "$(MODEL)" $(ARGS)

# In the order of their folders, tests share the services that their packages start.
# The tests start hundreds of Python processes, which would each compile our sources without a bytecode cache.
test: install-dev
	$(if $(filter --fast,$(ARGS)),,@scripts/require postgresql pgbouncer chromium curl promtool)
	PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: install-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/installed-$(TORCH)
	@scripts/require redis

install-dev: .venv/installed-dev
	@scripts/require redis

.venv/installed-cpu .venv/installed-cuda: .venv/installed-%: pyproject.toml requirements.txt | $(BIN)/pip
	@scripts/choose-torch $* $(BIN)/python
	$(BIN)/pip install --editable .
	@touch $@

# The tests need Triton, and a torchvision that fits torch, so they use the CUDA build on any machine.
# They read the published chat templates that trl ships, and never import it.
.venv/installed-dev: pyproject.toml requirements.txt | $(BIN)/pip
	@scripts/choose-torch cuda $(BIN)/python
	$(BIN)/pip install --editable '.[dev]'
	$(BIN)/pip install --no-deps trl==1.20.0
	@touch $@ .venv/installed-cpu .venv/installed-cuda

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: try make PYTHON=python3.12")'
	@PYTHON="$(PYTHON)" scripts/require venv
	$(PYTHON) -m venv .venv
