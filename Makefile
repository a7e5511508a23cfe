# Every target does its own set-up in .venv. To use an environment that you already have, name its
# interpreter, as in `make test PYTHON=python`; then nothing is installed into it.

# An exact version, so that pip takes a CPU wheel of it wherever one is on offer.
TORCH ?= torch==2.13.0
VENV := .venv

ifndef PYTHON
PYTHON := $(VENV)/bin/python
RUN_ENV := $(VENV)/.hf
DEV_ENV := $(VENV)/.dev
endif

export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))

# A CPU build of torch cannot load CUDA kernels, so they are skipped unless TORCHQKERN_CUDA is set.
CUDA_WISH = TORCHQKERN_CUDA=$${TORCHQKERN_CUDA-$$($(PYTHON) -c \
	'import torch; print("" if torch.version.cuda else 0)')}
NATIVE_SOURCES = $(shell find csrc test benchmarks -name '*.h' -o -name '*.cpp' -o -name '*.cu' \
	-o -name '*.cuh' -o -name '*.metal' -o -name metal_stdlib)

# test-quick leaves out what builds an emulator, downloads, compiles a graph or is mostly other
# processes, and the longest files of a layer that has others.
SLOW_TESTS := gpu mps native test_quantize_sanitized.py test_benchmarks.py test_demo.py test_docs.py \
	cli/test_cli.py distributed/test_two_ranks.py weights/test_processes.py \
	hf/test_hf_graphs.py hf/test_generate_graphs.py hf/test_gguf_saving.py \
	hf/test_hf_adapters.py hf/test_hf_saving.py hf/test_finetuning.py hf/test_other_libraries.py \
	test_finetune_example.py
QUICK = -n 2 --dist loadfile -m 'not emulated and not download' \
	-k 'not (compile or inductor or portable or is_patched)' $(addprefix --ignore test/,$(SLOW_TESTS))

.PHONY: help demo test test-quick lint bench dist check-install build dev clean
.NOTPARALLEL:

help: ## list these targets
	@grep -hE '^[a-z-]+:.*## ' $(MAKEFILE_LIST) | sed -E 's/:.*## /\t/' | expand -t 16

demo: build ## quantize a small language model and stream an answer; ARGS go to the demo
	$(PYTHON) examples/demo.py $(ARGS)

test: dev build ## run the tests; ARGS go to pytest
	$(PYTHON) -m pytest $(ARGS)

test-quick: dev build ## those for the edit loop: every layer, but no emulator or download
	OMP_WAIT_POLICY=passive $(PYTHON) -m pytest -q $(QUICK) $(ARGS)

lint: dev ## ruff, mypy and clang-format
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	@echo clang-format --dry-run --Werror ...
	@$(PYTHON) -c 'import clang_format; clang_format.clang_format()' --dry-run --Werror $(NATIVE_SOURCES)

bench: dev build ## time linear against its peers; ARGS go to the driver
	$(PYTHON) -m benchmarks.linear $(ARGS)

dist: dev ## write an sdist and a wheel to dist/
	@$(CUDA_WISH) $(PYTHON) -m tools.check_install --ways

check-install: dev ## install those and a git URL outside the checkout, and run each; takes ARGS
	@$(CUDA_WISH) $(PYTHON) -m tools.check_install $(ARGS)

build: $(RUN_ENV) ## compile what changed
	@$(CUDA_WISH) $(PYTHON) setup.py -q build_ext --inplace

dev: $(DEV_ENV) ## install the test and lint tools

clean: ## remove what was compiled
	rm -rf build dist torchqkern/_backends/*.so

$(VENV)/.torch:
	python3 -m venv $(VENV)
	$(PYTHON) -m pip install -q '$(TORCH)' 'setuptools>=77' wheel ninja numpy
	touch $@

$(VENV)/.hf $(VENV)/.dev: $(VENV)/.%: pyproject.toml $(VENV)/.torch
	@echo "Installing torchqkern[$*]; the first build takes a few minutes"
	@$(CUDA_WISH) $(PYTHON) -m pip install -q --no-build-isolation -e '.[$*]'
	touch $@

-include gpu.mk
