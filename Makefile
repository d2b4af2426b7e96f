# Every target first sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin
LOWEST := tests/shards/test_{exactness,counter,chat,hub,sandbox,shortcuts}.py tests/aggregator/{counting,report} \
	tests/aggregator/test_{definitions,frames,query,rows,stored}.py tests/aggregator/integrations/test_proxy.py
SHELL := bash

.PHONY: demo test lowest lint bench e2e soak

demo: .venv/.installed
	@$(BIN)/tokenlane report docs/examples/requests.jsonl -t HuggingFaceTB/SmolLM2-135M-Instruct

test: .venv/.dev
	$(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal

# The counting, store and report tests, with each dependency at its lower bound.
lowest: .venv/lowest/.installed
	.venv/lowest/bin/pytest -n auto --maxprocesses 4 --dist worksteal $(LOWEST)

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

.venv/lowest/.installed: pyproject.toml | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .venv/lowest
	$(BIN)/uv pip install --quiet --compile-bytecode --python .venv/lowest --resolution lowest-direct -e '.[transformers]'
	$(BIN)/uv pip install --quiet --python .venv/lowest pytest pytest-xdist pip trustme httpx gguf \
		"mistral-common[sentencepiece]" --constraints <($(BIN)/uv pip freeze --quiet --python .venv/lowest --exclude-editable)
	@touch $@
