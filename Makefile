# Each target installs what it needs into a virtual environment of its own.

VENV ?= .venv
# The extra for this machine's GPU, if any. CUDA 13 needs driver 580 and compute capability 7.5.
CUDA ?= $(shell nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null \
	| awk -F, 'NR == 1 && $$1 + 0 > 0 { print ($$1 + 0 >= 580 && $$2 + 0 >= 7.5 ? "cuda" : "cuda12") }')
# The Hopper kernels need a JAX that needs Python 3.12.
PYTHON ?= $(shell $(if $(CUDA),bash .ci/find-python 12 2>/dev/null ||) bash .ci/find-python 11)
# What installs the packages. uv is several times faster than pip, but ignores pip's settings.
INSTALLER ?= uv
# More arguments for the installer.
ALSO ?=
# More arguments for pytest, such as the files to run.
TESTS ?=
# A Python that already has all that the tests need. The test, fuzz and memcheck targets use it.
WITH ?=
# For how long `make fuzz` draws seeds, or else the seeds that it replays.
SECONDS = 300
SEED =

BIN := $(VENV)/bin
comma := ,
UV := $(filter uv,$(INSTALLER))
TESTER := $(or $(WITH),$(BIN)/python)
TESTER_READY := $(if $(WITH),,$(VENV)/has-dev)
PYTEST := $(TESTER) -m pytest --numprocesses auto --maxprocesses 8

.PHONY: demo test test-all test-gpu fuzz lint docs notebook benchmark memcheck

demo: $(VENV)/has-examples
	$(BIN)/python -m examples.language_model $(if $(TEXT),--text "$(TEXT)")

test: $(TESTER_READY)
	$(PYTEST) --set core $(TESTS)

test-all: $(TESTER_READY)
	$(PYTEST) $(TESTS)

test-gpu: $(TESTER_READY)
	$(TESTER) -m pytest --numprocesses logical --maxprocesses 16 --set gpu --require-gpu $(TESTS)

fuzz: $(TESTER_READY)
	$(TESTER) -m tests.fuzz $(if $(SEED),--seed $(SEED),--seconds $(SECONDS)) $(FLAGS)

lint: $(VENV)/has-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

docs: $(VENV)/has-dev
	$(BIN)/mkdocs build --strict

# FLAGS=--inplace stores the outputs.
notebook: $(VENV)/has-dev
	PATH="$(abspath $(BIN)):$$PATH" jupyter execute $(FLAGS) notebooks/*.ipynb

memcheck: $(TESTER_READY)
	tests=$$($(TESTER) -m pytest --collect-only -q --require-gpu tests/api/test_attention.py \
		tests/problem/test_terms.py tests/api/test_varlen.py tests/api/test_precision.py \
		tests/api/test_paged.py tests/api/test_quantised.py tests/masks/test_tree.py \
		tests/compat/test_pallas.py tests/backends/hopper/test_bounds.py tests/sparse \
		tests/api/test_latent.py tests/backends/test_wide_heads.py \
		tests/backends/test_gather.py tests/schedule/test_tile_lists.py \
		tests/masks/test_neighborhood.py tests/backends/derivatives/test_cases.py \
		-k "(ragged or in_bounds or blocks_of_24 or spare_blocks) and not xla and not interpreter \
		and (every_mask or test_pages or not test_wide_heads.py) \
		and (not test_cases.py or (test_tangents or test_second_derivatives) \
		and (short or lengths or every_term or packed))" $(TESTS)) && \
	echo "$$tests" | grep :: | JAX_DISABLE_JIT=1 XLA_PYTHON_CLIENT_ALLOCATOR=cuda_async \
		xargs -d '\n' -P 16 -n 8 \
		compute-sanitizer --tool memcheck --padding 4096 --target-processes application-only \
		--error-exitcode 1 $(TESTER) -m pytest -q --require-gpu

benchmark: $(VENV)/has-examples
	$(BIN)/python -m benchmarks

$(BIN)/python:
	@python="$(PYTHON)"; test -n "$$python" && "$$python" -m venv "$(VENV)"

$(BIN)/uv: | $(BIN)/python
	$(BIN)/python -m pip install --quiet uv

$(VENV)/has-%: pyproject.toml | $(BIN)/$(or $(UV),python)
	$(BIN)/python -m $(UV) pip install --quiet \
		--editable ".[$*$(if $(CUDA),$(comma)$(CUDA))]" $(ALSO)
	@touch $@
