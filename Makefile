PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN := .venv/bin
# What installs the packages other than torch. `uv pip` also works, and takes a fraction of the time.
PIP ?= $(BIN)/pip
CHIP := $(filter nvidia ascend,$(DEEPINFER_ACCELERATOR))
INSTALLED := .venv/installed$(CHIP:%=-%)
# torch-npu refuses to load beside CUDA.
TORCH := $(shell grep '^torch==' requirements-dev.txt)$(if $(filter ascend,$(CHIP)),+cpu)
# The ends of the range that deepinfer_nvidia admits. The tests compile the kernels under both.
OLDEST_TRITON := 3.6.0
NEWEST_TRITON := 3.9.0
APART := .venv/newest-triton

.PHONY: run test test-all lint install

# The old answers are removed, because a job with a complete output has nothing left to do.
run: $(INSTALLED)
	@mkdir -p build && rm -f build/answers.jsonl
	$(BIN)/deepinfer batch --model $(MODEL) --temperature 0 --max-tokens 64 \
		-i examples/prompts.jsonl -o build/answers.jsonl
	@$(BIN)/python examples/show_answers.py build/answers.jsonl

# Whole files go to a worker, because their tests share engines. tests/conftest.py orders them.
# A test that kills its worker would otherwise be run again by each replacement.
test: $(INSTALLED) $(APART)/$(NEWEST_TRITON)
	OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder \
		--max-worker-restart 0 $(SLOW)

test-all: SLOW := --slow
test-all: test

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(INSTALLED)
ifneq ($(CHIP),)
	$(BIN)/deepinfer plugins
	@$(BIN)/python plugins/prerequisites.py libraries $(CHIP)
endif

# Where torch brings no Triton of its own, the kernels are tested on the oldest that they support.
$(INSTALLED): requirements-dev.txt $(wildcard pyproject.toml */pyproject.toml plugins/*/pyproject.toml)
	$(if $(CHIP),$(PYTHON) plugins/prerequisites.py system $(CHIP))
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	@$(BIN)/pip install $(TORCH) || { echo "error: no $(TORCH). Set PIP_EXTRA_INDEX_URL to an" \
		"index that has it: https://pytorch.org/get-started/locally/"; exit 1; }
	$(if $(CHIP),$(BIN)/pip install $(TORCH) -e '.[$(CHIP)]')
	$(BIN)/pip show -qq triton || $(PIP) install 'triton==$(OLDEST_TRITON); sys_platform == "linux"'
	$(PIP) install -r requirements-dev.txt
	touch $@

$(APART)/$(NEWEST_TRITON): | $(INSTALLED)
	rm -rf $(APART) && mkdir $(APART)
	$(PIP) install --no-deps --target $(APART) 'triton==$(NEWEST_TRITON); sys_platform == "linux"'
	touch $@
