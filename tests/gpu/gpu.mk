# The GPU executors. docs/executors.md says what each target proves.
GPU_VENV ?= .venv-gpu
TRITON ?= .venv-triton

.PHONY: test-gpu-simulated test-gpu-compile test-gpu

test-gpu-simulated: $(READY) $(TRITON)/.ready ## Run the GPU path on a simulated device; needs g++
	PYTHONPATH=$(TRITON) OMP_NUM_THREADS=1 THUNDER_MAGIC_BACKENDS=triton-simulated \
		$(PYTHON) -m pytest -q tests/gpu

# Triton stays out of the main environment, whose tests are those of a machine without it.
$(TRITON)/.ready: | $(READY)
	$(PYTHON) -m pip install --quiet --upgrade --no-deps --target $(TRITON) triton==3.6.0
	touch $@

test-gpu-compile: ## Compile with real nvFuser and Triton; needs no GPU, but 10 GB of disk
	sh tests/gpu/without_gpu.sh $(GPU_VENV)

test-gpu: ## Correctness and benchmarks on a real GPU; installs nothing
	sh tests/gpu/on_gpu.sh $(or $(GPU_PYTHON),$(GPU_VENV)/bin/python $(VENV)/bin/python python3)
