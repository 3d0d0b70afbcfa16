"""Whole models on `cuda:0`, with the default executors: eager's results, launches and memory."""

import gc

import pytest
import torch

import thunder_magic as thunder
from gpu import backends, models, simulated

pytestmark = backends.needs("nvfuser", "triton")

# Torch's libraries run these in both, so no fusion takes them away.
LIBRARY = ("mm", "addmm", "convolution", "_scaled_dot_product")


def gpt():
    def batch():
        tokens = torch.randint(257, (4, 16), device="cuda")
        return tokens, tokens.flatten().roll(1)

    return models.GPT(257, 16, width=16, heads=2), batch


def resnet():
    def batch():
        return torch.randn(8, 3, 16, 16, device="cuda"), torch.randint(10, (8,), device="cuda")

    return models.resnet(8), batch


def train(step, make, dtype, steps):
    gc.collect()
    torch.manual_seed(0)
    model, batch = make()
    optimizer = torch.optim.AdamW(model.cuda().parameters(), lr=1e-3)
    scaler = torch.amp.GradScaler(init_scale=1024.0, enabled=dtype is torch.float16)
    losses, counts = [], []
    for _ in range(steps):
        inputs = batch()
        with models.counting() as count:
            losses.append(step(model, optimizer, scaler, dtype, *inputs).item())
        counts.append(count)
    return torch.tensor(losses), counts


def outside_libraries(count):
    calls = sum(n for name, n in count.operators.items() if name.startswith(LIBRARY))
    return count.launches - calls


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("make", [gpt, resnet])
def test_whole_steps(make, dtype):
    """In float16 the step has a `GradScaler`."""
    jitted = thunder.jit(models.train_step)
    expected, theirs = train(models.train_step, make, dtype, steps=4)
    found, ours = train(jitted, make, dtype, steps=4)
    torch.testing.assert_close(found, expected, rtol=1e-4 if dtype.itemsize == 4 else 1e-2, atol=0)
    assert thunder.cache_hits(jitted) == 2, thunder.explain(jitted)
    if not simulated.is_installed():
        return
    warm, eager = ours[-1], theirs[-1]
    in_libraries = eager.launches - outside_libraries(eager)
    print(f"launches: {warm.launches}, eager's {eager.launches}, of which {in_libraries} stay")
    print("peaks over eager's:", *(f"{count.peak / eager.peak:.2f}" for count in ours))
    assert warm.kernels and warm.synchronizations == eager.synchronizations
    assert 2 * outside_libraries(warm) <= outside_libraries(eager)
    # In float32 the libraries' calls leave too little. As CUDA graphs, all steps are far below.
    assert 2 * warm.launches <= eager.launches or dtype is torch.float32
    assert warm.peak <= eager.peak
    assert max(count.peak for count in ours) <= 1.3 * eager.peak


@backends.needs("triton-simulated")
def test_the_memory_of_a_module_whose_backward_runs_later():
    """Its activations weigh as much as its gradients, which eager never holds at once."""
    layers = [x for _ in range(12) for x in (torch.nn.Linear(64, 64), torch.nn.Tanh())]
    model, peaks = torch.nn.Sequential(*layers).cuda(), []
    jitted = thunder.jit(model)
    for each in (model, jitted, jitted, jitted):
        model.zero_grad()
        with simulated.counting() as count:
            each(torch.randn(64, 64, device="cuda")).sum().backward()
        peaks.append(count.peak)
    assert thunder.cache_hits(jitted) == 2
    assert max(peaks) <= 1.3 * peaks[0]
    assert peaks[-1] <= peaks[0] + 512  # a kernel sums the last bias's gradient sooner than eager


def test_a_llama_generates_with_a_static_cache():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "vocab_size": 97, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(num_attention_heads=4, num_key_value_heads=2, **sizes)
    model = transformers.LlamaForCausalLM(config).cuda().eval()
    jitted, prompt = thunder.jit(model), torch.randint(3, 97, (2, 5), device="cuda")
    options = {"cache_implementation": "static", "disable_compile": True, "do_sample": False}
    options |= {"min_new_tokens": 8, "max_new_tokens": 8, "pad_token_id": 0}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    found, expected = (each.generate(prompt, **options) for each in (jitted, model))
    assert torch.equal(found.sequences, expected.sequences)
    torch.testing.assert_close(found.logits, expected.logits)
    assert thunder.cache_hits(jitted) >= 6, thunder.explain(jitted)
    assert set(backends.ON_CUDA) & {claim.executor for claim in thunder.claims(jitted)}
