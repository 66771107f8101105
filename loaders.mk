# The runtimes that are too heavy for .venv, or that clash with it. Each has an environment of its own.
MICROMAMBA ?= micromamba

.PHONY: test-loaders test-loaders-tiny benchmark-targets

test-loaders-tiny: .venv/installed-dev .venv-mlx/installed .venv-llama/installed
	$(BIN)/pytest -q tests/heavy_loaders.py -k "not test_a_real"

test-loaders: .venv/installed-dev .venv-mlx/installed .venv-modelopt/installed .venv-llama/installed
	$(BIN)/pytest -q tests/heavy_loaders.py

benchmark-targets: .venv/installed-dev .venv-mlx/installed
	$(BIN)/python benchmarks/targets.py

.venv-mlx/installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q $(if $(filter Darwin,$(shell uname -s)),mlx,'mlx[cpu]')==0.32.5 mlx-lm==0.32.2
	touch $@

.venv-modelopt/installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q -c constraints.txt torch
	$(@D)/bin/pip install -q -c constraints.txt nvidia-modelopt==0.49.0
	touch $@

.venv-llama/installed:
	$(MICROMAMBA) create -q -y -p $(CURDIR)/$(@D) -c conda-forge 'llama.cpp=*=cpu*'
	touch $@
