# The runtimes that are too heavy for .venv, or that clash with it. Each has an environment of its own.
MICROMAMBA ?= micromamba
HEAVY := tests/heavy_cards.py tests/heavy_loaders.py tests/heavy_published_jobs.py tests/heavy_gguf.py tests/heavy_gguf_tokens.py

.PHONY: sweep test-loaders test-loaders-tiny test-vllm benchmark-targets

test-loaders-tiny: .venv/installed-dev .venv-mlx/installed .venv-llama/installed
	$(BIN)/pytest -q $(HEAVY) -k "not test_a_real and not test_vllm"

test-vllm: .venv/installed-dev .venv-vllm/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -q tests/heavy_vllm.py tests/heavy_published_jobs.py -k "not test_mlx"

test-loaders: .venv/installed-dev .venv-mlx/installed .venv-modelopt/installed .venv-llama/installed
	$(BIN)/pytest -q $(HEAVY) -k "not test_vllm"

sweep: .venv/installed-dev .venv-mlx/installed .venv-vllm/installed
	$(BIN)/python -m tests.sweep --vllm

benchmark-targets: .venv/installed-dev
	$(BIN)/python benchmarks/targets.py

# mlx-optiq is here for its Mage-VL alone. Its own dependencies would bring an older transformers.
.venv-mlx/installed: loaders.mk
	@$(VENV)
	$(@D)/bin/pip install -q $(if $(filter Darwin,$(shell uname -s)),mlx,'mlx[cpu]')==0.32.5 mlx-lm==0.32.2
	$(@D)/bin/pip install -q --no-deps mlx-optiq==0.7.7
	touch $@

.venv-modelopt/installed:
	@$(VENV)
	$(@D)/bin/pip install -q -c constraints.txt torch
	$(@D)/bin/pip install -q -c constraints.txt nvidia-modelopt==0.49.0
	touch $@

# vLLM's CUDA wheel, for its Python code alone. Its own dependencies are several GB of CUDA libraries.
.venv-vllm/installed: tests/rehearsal/requirements.txt
	@$(VENV)
	$(@D)/bin/pip install -q -c constraints.txt torch
	$(@D)/bin/pip install -q --no-compile -r $<
	$(@D)/bin/pip install -q --no-compile --no-deps vllm==0.33.0 humming-kernels==0.1.19
	touch $@

.venv-llama/installed:
	$(MICROMAMBA) create -q -y -p $(CURDIR)/$(@D) -c conda-forge 'llama.cpp=*=cpu*'
	touch $@
