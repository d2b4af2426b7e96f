# Every target first sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench e2e soak

demo: .venv/.installed
	@$(BIN)/tokenlane report docs/examples/requests.jsonl -t HuggingFaceTB/SmolLM2-135M-Instruct

test: .venv/.dev
	$(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.dev
	$(BIN)/pytest bench

e2e: .venv/.dev
	E2E=1 $(BIN)/pytest tests/e2e

soak: .venv/.dev
	SOAK=1 $(BIN)/pytest -s tests/aggregator/test_soak.py

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check uv

.venv/.installed: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python .venv -e .
	@touch $@

.venv/.dev: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python .venv -e '.[dev]'
	@touch $@
