"""Memory-bound functions as people write them. Each maker takes a divisor for the leading sizes."""

import torch
import torch.nn.functional as F


def bias_gelu(shrink):
    def function(x, bias):
        h = x + bias
        return 0.5 * h * (1 + torch.tanh(0.79788456 * (h + 0.044715 * h**3)))

    return function, lambda: (torch.randn(2048 // shrink, 3072), torch.randn(3072))


def residual_rms_norm(shrink):
    def function(x, residual, weight):
        h = (x + residual).float()
        return (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype) * weight

    shapes = [(2048 // shrink, 2048), (2048 // shrink, 2048), (2048,)]
    return function, lambda: [torch.randn(shape).bfloat16() for shape in shapes]


def masked_softmax(shrink):
    def function(scores, mask):
        return (scores * 0.125).masked_fill(mask, float("-inf")).softmax(-1)

    n = max(256 // shrink, 8)
    return function, lambda: (torch.randn(4, 12, n, n), torch.ones(n, n, dtype=torch.bool).triu(1))


def rotary(shrink):
    def function(q, cos, sin):
        q = q.transpose(1, 2)
        low, high = q.chunk(2, dim=-1)
        return q * cos + torch.cat((-high, low), dim=-1) * sin

    n = 512 // shrink
    return function, lambda: (torch.randn(4, n, 16, 64), torch.randn(n, 64), torch.randn(n, 64))


def capped_cross_entropy(shrink):
    def function(logits, target):
        return F.cross_entropy(30 * torch.tanh(logits / 30), target)

    n = 512 // shrink
    return function, lambda: (torch.randn(n, 16384), torch.randint(16384, (n,)))


def adam_step(shrink):
    @torch.no_grad()
    def function(params, grads, means, squares, count):
        count += 1
        for p, g, m, v in zip(params, grads, means, squares, strict=True):
            m.mul_(0.9).add_(g, alpha=0.1)
            v.mul_(0.999).addcmul_(g, g, value=0.001)
            p -= 1e-3 * (m / (1 - 0.9**count)) / ((v / (1 - 0.999**count)).sqrt() + 1e-8)
        return params[0]

    shapes = [(768 // shrink, 768), (768,)] * 2
    return function, lambda: (*([torch.rand(s) for s in shapes] for _ in range(4)), torch.ones(()))


def recurrence(shrink):
    def function(xs, h, c, weight):
        for x in xs:
            i, f, g, o = (torch.cat((x, h), -1) @ weight).chunk(4, -1)
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            h = o.sigmoid() * c.tanh()
        return h

    shapes = [(3, 8, 32), (8, 32), (8, 32), (64, 128)]
    return function, lambda: [torch.randn(shape) / 4 for shape in shapes]


def tiny(shrink):
    return lambda x, y: (x * y + 1).relu(), lambda: (torch.randn(64), torch.randn(64))


def layer_norm(shrink):
    def function(x, weight, bias):
        return F.layer_norm(x, weight.shape, weight, bias)

    return function, lambda: (torch.randn(4096 // shrink, 768), torch.randn(768), torch.randn(768))


def batch_norm(shrink):
    def function(x, weight, bias, mean, variance):
        return F.batch_norm(x, mean.detach(), variance.detach(), weight, bias, True).sigmoid()

    def inputs():
        return torch.randn(max(32 // shrink, 2), 16, 28, 28), *(torch.rand(16) for _ in range(4))

    return function, inputs


WORKLOADS = [
    bias_gelu,
    residual_rms_norm,
    masked_softmax,
    rotary,
    capped_cross_entropy,
    adam_step,
    recurrence,
    tiny,
    layer_norm,
    batch_norm,
]
