# Each target installs what it needs into a virtual environment of its own.

VENV ?= .venv
# The extra for this machine's GPU, if any. CUDA 13 needs driver 580 and compute capability 7.5.
CUDA ?= $(shell nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null \
	| awk -F, 'NR == 1 && $$1 + 0 > 0 { print ($$1 + 0 >= 580 && $$2 + 0 >= 7.5 ? "cuda" : "cuda12") }')
# The Hopper kernels need a JAX that needs Python 3.12.
PYTHON ?= $(shell $(if $(CUDA),bash .ci/find-python 12 2>/dev/null ||) bash .ci/find-python 11)
# More arguments for pip.
ALSO ?=
# More arguments for pytest, such as the files to run.
TESTS ?=
# A Python that already has all that the tests need. The test and fuzz targets then install nothing.
WITH ?=
# For how long `make fuzz` draws seeds, or else the seeds that it replays.
SECONDS = 300
SEED =

BIN := $(VENV)/bin
comma := ,
TESTER := $(or $(WITH),$(BIN)/python)
TESTER_READY := $(if $(WITH),,$(VENV)/has-dev)

.PHONY: demo test test-gpu fuzz lint notebook benchmark memcheck

demo: $(VENV)/has-examples
	$(BIN)/python -m examples.language_model $(if $(TEXT),--text "$(TEXT)")

test: $(TESTER_READY)
	$(TESTER) -m pytest --numprocesses auto --maxprocesses 8 --set core $(TESTS)

test-gpu: $(TESTER_READY)
	$(TESTER) -m pytest --numprocesses logical --maxprocesses 16 --set gpu --require-gpu $(TESTS)

fuzz: $(TESTER_READY)
	$(TESTER) -m tests.fuzz $(if $(SEED),--seed $(SEED),--seconds $(SECONDS)) $(FLAGS)

lint: $(VENV)/has-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

# FLAGS=--inplace stores the outputs.
notebook: $(VENV)/has-dev
	PATH="$(abspath $(BIN)):$$PATH" jupyter execute $(FLAGS) notebooks/*.ipynb

memcheck: $(VENV)/has-dev
	JAX_DISABLE_JIT=1 XLA_PYTHON_CLIENT_ALLOCATOR=cuda_async compute-sanitizer --tool memcheck \
		--padding 4096 --target-processes application-only --error-exitcode 1 \
		$(BIN)/python -m pytest tests/api/test_attention.py tests/problem/test_terms.py tests/api/test_varlen.py \
		tests/api/test_precision.py tests/sparse \
		-k "(ragged or in_bounds or blocks_of_24 or spare_blocks) and not xla"

benchmark: $(VENV)/has-examples
	$(BIN)/python -m benchmarks

$(BIN)/python:
	@python="$(PYTHON)"; test -n "$$python" && "$$python" -m venv "$(VENV)"

$(VENV)/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*$(if $(CUDA),$(comma)$(CUDA))]" $(ALSO)
	@touch $@
