# Every target first sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin
# The tests that exercise a dependency. Of those that are made for each model, only a few models' run.
LOWEST := tests/shards/{test_counter,engines/test_exactness,chat/test_{chat,sandbox,shortcuts},tokenizers/test_hub}.py \
	tests/aggregator/{figures,report} tests/aggregator/{counting/test_units,cli/test_query,integrations/test_proxy}.py \
	tests/aggregator/{render/test_layout,store/test_{packing,rows,stored}}.py \
	--ignore=tests/aggregator/report/test_{capacity,verdicts}.py \
	-k "not (newer or deepseek or llama-3 or gpt-oss or gemma or mistral-7b or (kimi-k and not small))"
SHELL := bash
SOURCES := pyproject.toml setup.py $(wildcard native/*)
CHECKED := -std=c11 -O1 -g -Wall -Wextra -Wpedantic -Werror -fsanitize=address,undefined -fno-sanitize-recover=all
PARALLEL ?= -n auto --maxprocesses 4 --dist worksteal
FUZZ_SECONDS ?= 600

.PHONY: demo test lowest sanitize fuzz lint bench e2e soak

demo: .venv/.installed
	@$(BIN)/tokenlane report docs/examples/requests.jsonl -t HuggingFaceTB/SmolLM2-135M-Instruct

test: .venv/.dev
	$(BIN)/pytest $(PARALLEL)

# The tests of LOWEST, with each dependency at its lower bound.
lowest: .venv/lowest/.installed
	.venv/lowest/bin/pytest $(PARALLEL) $(LOWEST)

# The kernel's and the fold's tests, in copies of the source whose extension has ASan and UBSan. One has the SSE2
# code that users of x86-64 get. The other has the portable code, which differs only in how the kernel splits a text.
sanitize: .venv/.dev
	$(call sanitized,usual,) tests/shards/engines/test_native.py tests/aggregator/{model/test_wire,streams/test_laws}.py $(ONLY)
	$(call sanitized,portable,-U__SSE2__) tests/shards/engines/test_native.py -k small-nfc

define sanitized
rm -rf build/$(1) && mkdir -p build/$(1) && cp -r aggregator shards tokenlane build/$(1)
gcc $(CHECKED) $(2) -shared -fPIC -I$$($(BIN)/python -c 'import sysconfig as s; print(s.get_path("include"))') \
	native/*.c -o build/$(1)/shards/_native.abi3.so
LD_PRELOAD="$$(gcc -print-file-name=libasan.so) $$(gcc -print-file-name=libstdc++.so)" ASAN_OPTIONS=detect_leaks=0 \
	PYTHONMALLOC=malloc PYTHONSAFEPATH=1 PYTHONPATH=$(CURDIR)/build/$(1) \
	$(BIN)/pytest $(PARALLEL) -o "pythonpath=build/$(1) ."
endef

# It needs clang with libFuzzer. `make -j4 fuzz` runs the four at once.
fuzz: fuzz-kernel fuzz-loader fuzz-fold fuzz-unfold

fuzz-%: build/fuzz/run
	cd build/fuzz && TARGET=$* MODELS=models ./run -max_total_time=$(FUZZ_SECONDS) -max_len=2048 -timeout=20 $*

build/fuzz/run: .venv/.dev $(wildcard tests/fuzz/*.*)
	$(BIN)/python -m tests.fuzz.seeds build/fuzz
	clang $(CHECKED) -fsanitize=fuzzer -Inative tests/fuzz/fuzz.c $(filter-out %module.c,$(wildcard native/*.c)) -o $@

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.dev
	$(BIN)/pytest bench

e2e: .venv/.dev
	E2E=1 $(BIN)/pytest $(PARALLEL) tests/e2e

soak: .venv/.dev
	SOAK=1 $(BIN)/pytest -s tests/aggregator/drain/test_soak.py

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check uv

.venv/.installed: $(SOURCES) | $(BIN)/uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python .venv --reinstall-package tokenlane -e .
	@touch $@

.venv/.dev: $(SOURCES) | $(BIN)/uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python .venv --reinstall-package tokenlane -e '.[dev]'
	@touch $@

.venv/lowest/.installed: $(SOURCES) | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .venv/lowest
	$(BIN)/uv pip install --quiet --compile-bytecode --python .venv/lowest --resolution lowest-direct -e '.[transformers,basetenkenizer]'
	$(BIN)/uv pip install --quiet --python .venv/lowest pytest pytest-xdist pip trustme httpx gguf anthropic openai \
		"mistral-common[sentencepiece]" --constraints <($(BIN)/uv pip freeze --quiet --python .venv/lowest --exclude-editable)
	@touch $@
