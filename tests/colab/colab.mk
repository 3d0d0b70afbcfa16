# Colab's versions of Python, torch, IPython, ipywidgets and llvmlite. docs/magics.md has the list.
COLAB_VENV ?= .venv-colab

.PHONY: test-colab

test-colab: ## Install among Colab's versions and test there; needs Python 3.13 and 8 GB of disk
	sh tests/colab/run.sh $(COLAB_VENV)
