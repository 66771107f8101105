# Every target sets up .venv by itself.
IS_NEW_ENOUGH := -c 'import sys; sys.exit(sys.version_info < (3, 11))'
# macOS has 3.9 as python3, and newer ones under their full names.
PYTHONS := python3 python3.13 python3.12 python3.11 python3.14 python
PYTHON ?= $(shell for name in $(PYTHONS); do $$name $(IS_NEW_ENOUGH) 2>/dev/null && echo $$name && break; done)
# Makes the target's environment, anew if its Python is too old or gone.
VENV = $(@D)/bin/python $(IS_NEW_ENOUGH) 2>/dev/null || { \
	$(or $(PYTHON),false) $(IS_NEW_ENOUGH) 2>/dev/null || { \
		echo "Python 3.11 or newer is needed. Install one, or name it: make PYTHON=/path/to/python3.12" >&2; exit 1; }; \
	$(PYTHON) -m venv --clear $(@D); } && { test -x $(@D)/bin/pip || $(@D)/bin/python -m ensurepip --default-pip; }
BIN := .venv/bin
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
NOTEBOOKS ?= $(wildcard notebooks/*.ipynb)
# Jupyter refuses to start as root, which is the usual user in a container.
AS_ROOT := $(if $(filter 0,$(shell id -u)),--allow-root)
# One worker for each core, and one thread for each worker: oversubscribed threads are ten times slower.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q -n logical --maxprocesses 8 --durations 10
# llama.cpp, the judge of GGUF files. loaders.mk fetches and builds it once for each release.
LLAMA_RELEASE := 0.3.38
LLAMA_SHA256 := 0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f
LLAMA := .venv-llama-cpp
LLAMA_PROGRAMS := quantize imatrix tokenize gguf-split perplexity bench mtmd-cli server
CONVERTER := $(LLAMA)/release-$(LLAMA_RELEASE)
LLAMA_CPP := $(LLAMA)/build/bin/llama-cli

.PHONY: demo lab notebooks test-quick test test-slow lint benchmark gpu-check

demo: .venv/installed
	$(BIN)/workbench run $(MODEL) --budget 127300000 --out out/demo

lab: .venv/installed
	$(BIN)/jupyter lab $(AS_ROOT) --ServerApp.root_dir=notebooks \
		--LabApp.default_url=/lab/tree/01-quick-start.ipynb $(LAB_OPTIONS)

# Renews the committed outputs. Progress bars and widgets would be dead weight without a kernel.
notebooks: .venv/installed
	WORKBENCH_PROGRESS=0 HF_HUB_DISABLE_PROGRESS_BARS=1 HF_HUB_VERBOSITY=error \
		$(BIN)/jupyter nbconvert --to notebook --execute --inplace $(NOTEBOOKS) \
		--ExecutePreprocessor.store_widget_state=False --ExecutePreprocessor.record_timing=False \
		--Exporter.preprocessors=nbconvert.preprocessors.TagRemovePreprocessor \
		--TagRemovePreprocessor.remove_single_output_tags=needs-kernel

# For everyday use: under a minute on one core.
QUICK := text schemes/test_schemes.py schemes/test_block_grids.py model/test_inspection.py searching/test_allocation.py \
	targets/test_other_configs.py integration/test_interface.py integration/test_stored_formats.py

test-quick: .venv/installed-dev
	$(PYTEST) --dist loadfile -m "not slow" $(addprefix tests/,$(QUICK))

test: .venv/installed-dev $(CONVERTER)
	$(PYTEST) --dist loadfile -m "not slow"

test-slow: .venv/installed-dev
	$(PYTEST) --dist worksteal -m slow

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: .venv/installed-dev .venv-mlx/installed $(LLAMA_CPP)
	$(BIN)/python benchmarks/quality.py

gpu-check: .venv/installed-dev
	$(BIN)/python benchmarks/gpu_check.py

.venv/installed: pyproject.toml constraints.txt
	@$(VENV)
	$(BIN)/pip install -q -c constraints.txt torch
	$(BIN)/pip install -q -c constraints.txt -e .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install -q -c constraints.txt -e ".[dev]"
	touch $@

-include loaders.mk
