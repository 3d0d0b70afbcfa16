"""Unmodified models of the transformers library compile whole, with the default executors."""

import copy

import pytest
import torch

import thunder_magic as thunder
from support import assert_same

hf = pytest.importorskip("transformers")

_SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_TEXT = _SIZES | {"vocab_size": 50, "intermediate_size": 24, "num_key_value_heads": 1}
_PAIR = {"vocab_size": 50, "d_model": 16, "pad_token_id": 0, "decoder_start_token_id": 1} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 24))
}

# On torch 2.10 the default looks at the addresses of tensors, which no trace can do.
_EXPERTS = {"experts_implementation": "batched_mm"} if torch.__version__ < "2.11" else {}


def _tokens(length):
    return torch.randint(3, 50, (2, length))


def _text():
    mask = torch.tensor([[1] * 6, [1] * 4 + [0] * 2])
    return {"input_ids": _tokens(6), "attention_mask": mask, "labels": _tokens(6)}


def _images():
    return {"pixel_values": torch.randn(2, 3, 16, 16), "labels": torch.randint(2, (2,))}


def _speech():
    return {"input_features": torch.randn(2, 8, 16), "labels": _tokens(5)}


# The class of each, its sizes and its inputs.
MODELS = {
    "MixtralForCausalLM": (_TEXT | {"num_local_experts": 4} | _EXPERTS, _text),
    "Gemma2ForCausalLM": (_TEXT | {"head_dim": 8, "sliding_window": 4}, _text),
    "MambaForCausalLM": ({"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 1}, _text),
    "BartForConditionalGeneration": (_PAIR, _text),
    "WhisperForConditionalGeneration": (
        _PAIR | {"num_mel_bins": 8, "max_source_positions": 8},
        _speech,
    ),
    "ViTForImageClassification": (
        _SIZES | {"image_size": 16, "patch_size": 8, "problem_type": "single_label_classification"},
        _images,
    ),
}


def _build(name):
    torch.manual_seed(0)
    cls = getattr(hf, name)
    model = cls(cls.config_class(**MODELS[name][0]))
    return model, copy.deepcopy(model)


@pytest.mark.parametrize("name", MODELS)
def test_a_model_is_trained_and_evaluated(name):
    model, twin = _build(name)
    jitted = thunder.jit(twin, strict=True)
    for seed, training in enumerate((True, True, False, False)):
        seen = []
        for each in (jitted, model):
            torch.manual_seed(seed)
            each.train(training).zero_grad()
            with torch.set_grad_enabled(training):
                out = each(**MODELS[name][1]())
            if training:
                out.loss.backward()
            seen.append((out.loss, out.logits, [p.grad for p in each.parameters()], torch.rand(1)))
        assert_same(*seen)
    assert thunder.cache_hits(jitted) == 2, thunder.explain(jitted)


@pytest.mark.parametrize("name", ["MixtralForCausalLM", "BartForConditionalGeneration"])
def test_a_model_generates_through_its_cache(name):
    model, twin = (each.eval() for each in _build(name))
    twin.forward = thunder.jit(twin.forward, strict=True)
    options = {"min_new_tokens": 2, "max_new_tokens": 2, "do_sample": False}
    for _ in range(2):
        prompt = _tokens(4)
        options["attention_mask"] = torch.ones_like(prompt)
        assert_same(twin.generate(prompt, **options), model.generate(prompt, **options))
    assert thunder.cache_hits(twin.forward) == 2, thunder.explain(twin.forward)
