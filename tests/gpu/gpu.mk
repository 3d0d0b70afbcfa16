# The GPU executors. docs/executors.md says what each target proves.
GPU_VENV ?= .venv-gpu

.PHONY: test-gpu-compile test-gpu

test-gpu-compile: ## Compile for sm_90 with real nvFuser and Triton; needs no GPU, but 10 GB of disk
	sh tests/gpu/without_gpu.sh $(GPU_VENV)

test-gpu: ## Correctness and benchmarks on a real GPU; installs nothing
	sh tests/gpu/on_gpu.sh $(or $(GPU_PYTHON),$(GPU_VENV)/bin/python $(VENV)/bin/python python3)
