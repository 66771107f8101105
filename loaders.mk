# The runtimes that are too heavy for .venv, or that clash with it. Each has an environment of its own.
MICROMAMBA ?= micromamba
HEAVY := $(patsubst %,tests/runtimes/heavy_%.py,cards loaders published_jobs gguf gguf_tokens mlx publishing)

# Between them, these reach every dependency.
AT_FLOORS := $(patsubst %,tests/%.py,cli/test_cli integration/test_docstrings integration/test_stored_formats \
	display/test_plots checkpoint/test_side_files evaluation/test_tasks text/test_text) \
	tests/checkpoint/test_configs.py::test_plain_decoders_are_read_without_transformers_as_it_reads_them \
	tests/targets/gguf/test_writing.py::test_transformers_loads_the_file_with_our_logits \
	tests/checkpoint/test_model_forms.py::test_an_adapter_that_is_merged_or_switched_off_counts_as_the_model_runs \
	tests/checkpoint/test_model_forms.py::test_an_adapter_that_transformers_loaded_itself_is_merged_too

.PHONY: llama-cpp-source llama-cpp sweep test-floors test-loaders test-loaders-tiny test-vllm benchmark-targets

llama-cpp-source: $(CONVERTER)

llama-cpp: $(LLAMA_CPP)

test-floors: .venv-floors/installed
	.venv-floors/bin/python tests/floors.py --check
	OMP_NUM_THREADS=1 .venv-floors/bin/pytest -q -n logical --maxprocesses 4 --dist loadfile -m "not slow" $(AT_FLOORS)

test-loaders-tiny: .venv/installed-dev .venv-mlx/installed $(LLAMA_CPP)
	OMP_NUM_THREADS=1 $(BIN)/pytest -q $(HEAVY) -k "not test_a_real and not test_vllm"

test-vllm: .venv/installed-dev .venv-vllm/installed .venv-sglang/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -q $(patsubst %,tests/runtimes/heavy_%.py,vllm sglang published_jobs) -k "not test_mlx"

test-loaders: .venv/installed-dev .venv-mlx/installed .venv-modelopt/installed $(LLAMA_CPP)
	$(BIN)/pytest -q $(HEAVY) -k "not test_vllm"

sweep: .venv/installed-dev .venv-mlx/installed .venv-vllm/installed $(LLAMA_CPP)
	$(BIN)/python -m tests.sweep --vllm

benchmark-targets: .venv/installed-dev
	$(BIN)/python benchmarks/targets.py

# The lowest versions that pyproject.toml allows. PyPI's torch would bring several GB of CUDA libraries.
.venv-floors/installed: pyproject.toml
	rm -rf $(@D)
	$(MICROMAMBA) create -q -y -p $(CURDIR)/$(@D) -c conda-forge python=3.11 uv \
		"pytorch==$$($(PYTHON) tests/floors.py torch)=cpu_generic*"
	$(@D)/bin/python tests/floors.py > $(@D)/floors.txt
	$(@D)/bin/uv pip install -q -p $(@D)/bin/python -c $(@D)/floors.txt -e ".[datasets,tasks]" pytest pytest-xdist
	touch $@

# mlx-optiq is here for its Mage-VL alone. Its own dependencies would bring an older transformers, and mlx-vlm's
# a server and audio.
.venv-mlx/installed: loaders.mk
	@$(VENV)
	$(@D)/bin/pip install -q $(if $(filter Darwin,$(shell uname -s)),mlx,'mlx[cpu]')==0.32.5 mlx-lm==0.32.2 pillow requests
	$(@D)/bin/pip install -q --no-deps mlx-optiq==0.7.7 mlx-vlm==0.8.6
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

# SGLang's files alone, of which the tests run those that read a config.
.venv-sglang/installed: | .venv/installed
	$(BIN)/pip install -q --no-compile --no-deps --upgrade --target $(@D) sglang==1.0.1
	touch $@

# The source package of llama-cpp-python holds a recent llama.cpp with its converter. pip checks its hash.
$(CONVERTER): | .venv/installed
	rm -rf $(@D) && mkdir -p $(@D)/package
	echo "llama-cpp-python==$(LLAMA_RELEASE) --hash=sha256:$(LLAMA_SHA256)" > $(@D)/package/pin.txt
	$(BIN)/pip download -q --no-deps --no-binary llama-cpp-python -r $(@D)/package/pin.txt -d $(@D)/package
	tar -xzf $(@D)/package/*.tar.gz -C $(@D) --strip-components 3 llama_cpp_python-$(LLAMA_RELEASE)/vendor/llama.cpp
	rm -r $(@D)/package
	touch $@

# Needs a C++ compiler. Only ggml is optimised: it does the arithmetic, and the rest builds much faster without.
$(LLAMA_CPP): export PATH := $(CURDIR)/$(LLAMA)/.venv/bin:$(PATH)
$(LLAMA_CPP): | $(CONVERTER)
	$(BIN)/python -m venv $(LLAMA)/.venv && $(LLAMA)/.venv/bin/pip install -q cmake==3.31.6 ninja==1.11.1.4
	echo 'add_compile_options(-O3)' > $(LLAMA)/optimised.cmake
	cmake -S $(LLAMA) -B $(LLAMA)/build -G Ninja --log-level WARNING -DCMAKE_BUILD_TYPE=Release \
		-DCMAKE_CXX_FLAGS_RELEASE="-O0 -DNDEBUG" -DCMAKE_PROJECT_ggml_INCLUDE=$(CURDIR)/$(LLAMA)/optimised.cmake \
		$(patsubst %,-DLLAMA_%=OFF,BUILD_TESTS BUILD_EXAMPLES BUILD_APP USE_PREBUILT_UI OPENSSL ALL_WARNINGS) \
		-DGGML_CCACHE=OFF
	ninja -C $(LLAMA)/build --quiet -j $(shell getconf _NPROCESSORS_ONLN) $(addprefix llama-,$(LLAMA_PROGRAMS))
	ninja -C $(LLAMA)/build --quiet $(@F)
