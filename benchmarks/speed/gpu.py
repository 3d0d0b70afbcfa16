"""The workloads for a GPU, the most telling first.

Kernels move several times what an H100's cache holds. The group `launches` is bound by the host.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from benchmarks.speed import fields, kernels, models, steps
from benchmarks.speed.workload import Workload


def _gradients(program: Callable[..., Any], *args: torch.Tensor) -> Workload:
    """The forward and the backward, for all arguments that are floats."""
    wanted = [x.requires_grad_() for x in args if x.is_floating_point()]
    with torch.no_grad():
        given = torch.randn_like(program(*args))
    return Workload(program, lambda run: torch.autograd.grad(run(*args), wanted, given), 0, 0.02)


def cross_entropy_gradient(rows: int, words: int = 50_257) -> Workload:
    logits, labels = torch.randn(rows, words, dtype=torch.bfloat16), torch.randint(words, (rows,))
    return _gradients(lambda x, labels: F.cross_entropy(x.float(), labels), logits, labels)


def layer_norm_gradient(rows: int) -> Workload:
    def normalize(x, skip, gain, bias):
        return F.layer_norm(x + skip, gain.shape, gain, bias)

    shapes = [(rows, 1024), (rows, 1024), (1024,), (1024,)]
    return _gradients(normalize, *(torch.randn(shape, dtype=torch.bfloat16) for shape in shapes))


def batch_norm_gradient(images: int, side: int = 56) -> Workload:
    def normalize(x, gain, bias):
        return F.silu(F.batch_norm(x, None, None, gain, bias, training=True))

    return _gradients(normalize, torch.randn(images, 64, side, side), *map(torch.randn, (64, 64)))


def clipped_adamw(width: int) -> Workload:
    shapes = [(width, 4 * width), (4 * width,), (width, width), (width,)] * 8
    weights = [torch.zeros(shape, requires_grad=True) for shape in shapes]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    optimizer = torch.optim.AdamW(weights)

    def update():
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        return weights[0].detach()

    return Workload(update, lambda run: run(), 9 * sum(w.nbytes for w in weights), tolerance=1e-3)


class _Row(NamedTuple):
    group: str
    make: Callable[..., Workload]
    sizes: tuple[Any, ...] = ()
    tiny: tuple[Any, ...] = ()

    @property
    def name(self) -> str:
        return f"{self.group}.{self.make.__name__}"

    def workload(self, is_tiny: bool) -> Workload:
        made = self.make(*self.tiny if is_tiny else self.sizes)
        return dataclasses.replace(made, cuda_graphs=self.group == "graphs")


def _with_and_without_graphs(make: Callable[..., Workload], *tiny: Any) -> list[_Row]:
    return [_Row(group, make, tiny=tiny) for group in ("models", "graphs")]


def _of_transformers(rows: list[_Row]) -> list[_Row]:
    return rows if models.HAS_TRANSFORMERS else []


_TELLING = [
    _Row("kernels", kernels.bias_gelu, (32_768,), (2,)),
    _Row("kernels", kernels.swiglu, (32_768, torch.bfloat16), (2, torch.bfloat16)),
    _Row("kernels", kernels.rms_norm_bf16, (65_536,), (2,)),
    _Row("kernels", kernels.causal_softmax, (1536,), (1,)),
    _Row("kernels", kernels.rotary_embedding, (128,), (2, 4)),
    _Row("kernels", cross_entropy_gradient, (4096,), (4, 257)),
    _Row("kernels", layer_norm_gradient, (131_072,), (4,)),
    _Row("kernels", batch_norm_gradient, (256,), (2, 4)),
    *_with_and_without_graphs(steps.gpt_training, 1, 64, 2, 8, 65),
    *_with_and_without_graphs(steps.resnet_training, (1, 1), 4, 4, 16),
    *_of_transformers(_with_and_without_graphs(steps.llama_decoding, 1, 64, 65, 2, 8)),
    _Row("kernels", clipped_adamw, (1024,), (4,)),
    *_of_transformers([_Row("models", steps.bert_inference, tiny=(1, 64, 2, 8))]),
]
_OTHERS = [
    _Row("kernels", kernels.capped_loss_gradient, (8192,), (2,)),
    _Row("kernels", kernels.adam_update, (3072,), (8,)),
    _Row("launches", kernels.small_lstm),
    _Row("launches", kernels.three_tiny_operations),
    _Row("launches", kernels.one_tiny_operation),
    _Row("fields", fields.option_prices_f64, (16_000_057,), (101,)),
    _Row("fields", fields.wave_equation, (32_767,), (3,)),
    _Row("fields", fields.gravity, (8191,), (11,)),
    _Row("fields", fields.image_batch_u8, (512,), (2, 9)),
    _Row("fields", fields.game_of_life_u8, (64_000,), (4,)),
    _Row("fields", fields.gaussian_mixture, (2_000_000,), (20,)),
    _Row("fields", fields.standardized_table, (2_000_003,), (23,)),
    _Row("fields", fields.box_overlaps, (10_000,), (15,)),
]
TELLING = len(_TELLING)
WORKLOADS = {row.name: row.workload for row in _TELLING + _OTHERS}
