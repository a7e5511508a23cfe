# `make gpu` needs no network and installs nothing. It uses the environment that is active, or the
# one that PYTHON names, which needs a CUDA build of torch, ninja and the packages of the tests.
GPU_PYTHON := $(if $(RUN_ENV),python3,$(PYTHON))
# LLAMA_BENCH is the path of a CUDA build of llama-bench, beside which whole models are timed.
RESULTS ?= results
SANITIZE = PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 --tool $(1) \
	$(GPU_PYTHON) test/gpu/sanitizer_workload.py

.PHONY: gpu gpu-build gpu-check gpu-sanitize gpu-bench gpu-plans

gpu: gpu-build gpu-check gpu-sanitize gpu-bench ## on a GPU machine: build, check, sanitize, time

gpu-build:
	TORCHQKERN_CUDA=1 $(GPU_PYTHON) setup.py -q build_ext --inplace

gpu-check:
	$(GPU_PYTHON) -m torchqkern check --device cuda
	$(GPU_PYTHON) -m pytest -q -m "not emulated" -k "cuda or real or on_device or machine_code" \
		$(ARGS)

gpu-sanitize:
	$(call SANITIZE,memcheck)
	$(call SANITIZE,racecheck)
	$(call SANITIZE,synccheck)

gpu-bench:
	$(GPU_PYTHON) -m benchmarks.cuda_linear --json $(RESULTS)/cuda_linear.json
	$(GPU_PYTHON) -m benchmarks.cuda_linear --format q4_k --dtypes bf16 --json $(RESULTS)/cuda_q4_k.json
	$(GPU_PYTHON) -m benchmarks.cuda_linear --format q6_k --dtypes bf16 --tokens 1 16
	$(GPU_PYTHON) -m benchmarks.cuda_linear --format q8_0 --dtypes bf16 --tokens 1 16
	$(GPU_PYTHON) -m benchmarks.cuda_moe --json $(RESULTS)/cuda_moe.json
	$(GPU_PYTHON) -m benchmarks.cuda_attention --json $(RESULTS)/cuda_attention.json
	$(GPU_PYTHON) -m benchmarks.cuda_models $(if $(LLAMA_BENCH),--llama-bench $(LLAMA_BENCH)) \
		--json $(RESULTS)/cuda_models.json

gpu-plans:
	$(GPU_PYTHON) -m benchmarks.cuda_plans --format fp6 --json test/data/plans/fp6.json
	$(GPU_PYTHON) -m benchmarks.cuda_plans --format q4_k --json test/data/plans/q4_k.json
