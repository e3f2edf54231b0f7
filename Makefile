# Every target first sets up .venv, if that is missing or older than pyproject.toml.

PYTHON ?= python3
JOBS ?= $(shell n=$$(getconf _NPROCESSORS_ONLN); echo $$((n < 8 ? n : 8)))
BIN := .venv/bin
READY := .venv/.installed

# Tests compile into a cache of their own, unless LORAWAVE_CACHE_DIR names one. Idle threads of
# torch sleep, since spinning would take the cores from the other jobs.
PYTEST = cache=$$(mktemp -d) && trap 'rm -rf "$$cache"' EXIT && OMP_WAIT_POLICY=PASSIVE \
	LORAWAVE_CACHE_DIR="$${LORAWAVE_CACHE_DIR:-$$cache}" $(WRAPPER) $(BIN)/python -m pytest -q -n $(JOBS)

.PHONY: demo test test-full sanitize lint codediff

demo: $(READY)
	$(BIN)/python playground/demo.py

test: lint
	$(PYTEST) -m "not full"

test-full: lint
	$(PYTEST)

# Without torch's caching allocator, each tensor's bounds are known. CUDA graphs need it, though.
# cuda-bindings asks the driver for functions that it may lack, which would count as API errors.
# With a filter on kernels' names, CUDA 13.0's racecheck crashes in torch's own kernels.
TOOL ?= memcheck
OURS = $(if $(filter racecheck,$(TOOL)),,--kernel-name kns=lw_)
sanitize: WRAPPER = PYTORCH_NO_CUDA_MEMORY_CACHING=1 \
	compute-sanitizer --tool $(TOOL) --target-processes all --launch-timeout 0 $(OURS) \
	--report-api-errors no --error-exitcode 1
sanitize: $(READY)
	$(PYTEST) -k "cuda and not (cuda_graph or generate_under_torch_compile)"

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Shows where the generated code has changed, as in `make codediff ARGS='main -t sm_90a'`.
codediff: $(READY)
	$(BIN)/python tools/codediff.py $(ARGS)

# Without a GPU, torch is pinned to the release that the CPU tests are run with.
$(READY): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	nvidia-smi -L >/dev/null 2>&1 || $(BIN)/python -c 'import torch' 2>/dev/null || \
		$(BIN)/python -m pip install --quiet torch==2.13.0
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@
