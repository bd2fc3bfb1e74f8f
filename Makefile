MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PYTHON ?= python3
BIN := .venv/bin

.PHONY: install install-dev run test lint

run: install
	@exec $(BIN)/python manage.py serve --model "$(MODEL)" $(ARGS)

# The tests start hundreds of Python processes, which would each compile our sources without a bytecode cache.
test: install-dev
	@scripts/require postgresql chromium curl
	PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest --numprocesses 2 --dist loadfile $(ARGS)

lint: install-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/installed
	@scripts/require redis

install-dev: install .venv/installed-dev

.venv/installed: pyproject.toml requirements.txt | $(BIN)/pip
	$(BIN)/pip install --editable .
	@touch $@

# The tests read the published chat templates that trl ships, and never import it.
.venv/installed-dev: .venv/installed
	$(BIN)/pip install --editable '.[dev]'
	$(BIN)/pip install --no-deps trl==1.20.0
	@touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: try make PYTHON=python3.12")'
	@PYTHON="$(PYTHON)" scripts/require venv
	$(PYTHON) -m venv .venv
