"""Models of flash and memory-efficient attention, with the layouts and seeds of torch's C++."""

import torch
import torch.nn.functional as F

from gpu.simulated.models import keep_mask
from gpu.simulated.operators import draw, model

_NO_STATE = (-1, -1)  # Without dropout, torch leaves the seed and offset uninitialized.


class _Attention:
    def __init__(self, query, key, value, bias, p, is_causal, scale, state):
        self.groups = query.shape[1] // key.shape[1]
        self.query = query.float()
        self.key, self.value = (x.float().repeat_interleave(self.groups, 1) for x in (key, value))
        self.scale = query.shape[-1] ** -0.5 if scale is None else scale
        scores = self.query @ self.key.mT * self.scale + (0 if bias is None else bias)
        if is_causal:
            scores.masked_fill_(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -torch.inf)
        self.logsumexp = scores.logsumexp(-1).nan_to_num(torch.nan, torch.inf, neginf=0)
        self.weights = (scores - self.logsumexp[..., None]).exp()
        self.dropout = keep_mask(scores.shape, p, *state) / (1 - p) if p else 1

    def result(self):
        return self.weights * self.dropout @ self.value

    def gradients(self, grad, result, logsumexp):
        """Those of the query, key, value and bias. Like the kernels, this trusts what was saved."""
        grad = grad.float()
        saved = logsumexp[..., : self.query.shape[2]]
        weights = self.weights * (self.logsumexp - saved).exp()[..., None]
        scores = weights * (grad @ self.value.mT * self.dropout - (grad * result).sum(-1, True))
        key, value = scores.mT @ self.query * self.scale, (weights * self.dropout).mT @ grad
        key, value = (x.unflatten(1, (-1, self.groups)).sum(2) for x in (key, value))
        return scores @ self.key * self.scale, key, value, scores


def _state(p, increment):
    """The generator's seed and offset, as the signed integers that a tensor holds."""
    return [(word + 2**63) % 2**64 - 2**63 for word in draw(increment)] if p else _NO_STATE


def _heads_inside(tensor, dtype):
    return (
        tensor.transpose(1, 2)
        .to(dtype)
        .clone(memory_format=torch.contiguous_format)
        .transpose(1, 2)
    )


def _laid_out_as(like, tensor):
    return torch.empty_like(like.transpose(1, 2)).transpose(1, 2).copy_(tensor)


@model("_scaled_dot_product_flash_attention")
def flash(query, key, value, p=0.0, is_causal=False, return_debug_mask=False, *, scale=None):
    state = _state(p, query.shape[0] * query.shape[1] * 32)
    attention = _Attention(query, key, value, None, p, is_causal, scale, state)
    return (
        _laid_out_as(query, attention.result()),
        attention.logsumexp.contiguous(),
        *(None, None, query.shape[2], key.shape[2]),
        torch.tensor(state).view(torch.uint64),
        torch.zeros((), dtype=torch.uint64),
        query.new_empty(0),
    )


@model("_scaled_dot_product_flash_attention_backward")
def flash_backward(grad, query, key, value, result, logsumexp, *rest, scale=None):
    *_, p, is_causal, state, _ = rest
    state = state.view(torch.int64).tolist()
    attention = _Attention(query, key, value, None, p, is_causal, scale, state)
    return tuple(
        map(_laid_out_as, (query, key, value), attention.gradients(grad, result, logsumexp))
    )


@model("_scaled_dot_product_efficient_attention")
def efficient(query, key, value, bias, with_logsumexp, p=0.0, is_causal=False, *, scale=None):
    if bias is not None and bias.dtype != query.dtype:
        raise RuntimeError("invalid dtype for bias - should match query's dtype")
    state = _state(p, query.shape[:3].numel() * key.shape[2])
    attention = _Attention(query, key, value, bias, p, is_causal, scale, state)
    logsumexp = F.pad(attention.logsumexp, (0, -query.shape[2] % 32), value=torch.inf)
    return (
        _heads_inside(attention.result(), query.dtype),
        logsumexp.contiguous() if with_logsumexp else logsumexp.new_empty(*query.shape[:2], 0),
        *map(torch.tensor, state),
    )


@model("_scaled_dot_product_efficient_attention_backward")
def efficient_backward(
    grad, query, key, value, bias, result, logsumexp, seed, offset, p, wanted, is_causal=False,
    *, scale=None,
):  # fmt: skip
    attention = _Attention(query, key, value, bias, p, is_causal, scale, (int(seed), int(offset)))
    *gradients, scores = attention.gradients(grad, result, logsumexp)
    length = scores.shape[-1]
    scores = F.pad(scores, (0, -length % 16)).to(query.dtype)[..., :length]
    return (
        *(_heads_inside(x, query.dtype) for x in gradients),
        scores if bias is not None and wanted[3] else None,
    )
