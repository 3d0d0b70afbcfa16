"""Architectures from transformers, unmodified and with random weights."""

import importlib
import importlib.util

import torch

from benchmarks.speed.workload import Workload, inferring


def from_transformers(architecture: str, **settings) -> torch.nn.Module:
    kind = getattr(importlib.import_module("transformers"), architecture)
    return kind(kind.config_class(**settings))


def gpt2() -> Workload:
    return inferring(
        from_transformers("GPT2LMHeadModel", n_layer=6), torch.randint(50_000, (1, 128))
    )


def bert() -> Workload:
    model = from_transformers(
        "BertModel", num_hidden_layers=6, hidden_size=384, intermediate_size=1536
    )
    return inferring(model, torch.randint(30_000, (8, 64)))


def resnet18() -> Workload:
    widths = [64, 128, 256, 512]
    model = from_transformers(
        "ResNetModel", layer_type="basic", hidden_sizes=widths, depths=[2, 2, 2, 2]
    )
    return inferring(model, torch.randn(4, 3, 224, 224))


def llama_training() -> Workload:
    sizes = {"hidden_size": 256, "intermediate_size": 688, "vocab_size": 4096}
    model = from_transformers(
        "LlamaForCausalLM", num_hidden_layers=4, num_attention_heads=8, use_cache=False, **sizes
    )
    text = torch.randint(4096, (8, 128))

    def step(run):
        model.zero_grad()
        run(text, labels=text).loss.backward()
        return model.get_input_embeddings().weight.grad

    return Workload(model, step)


HAS_TRANSFORMERS = importlib.util.find_spec("transformers") is not None
WORKLOADS = [gpt2, bert, resnet18, llama_training] if HAS_TRANSFORMERS else []
