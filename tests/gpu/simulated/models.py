"""Models of the CUDA kernels that the CPU lacks, or whose results have other types there."""

import torch

from gpu.simulated.operators import model

aten = torch.ops.aten


def wide(tensor):
    """The tensor in the type in which CUDA's kernels compute."""
    is_half = tensor is not None and tensor.dtype in (torch.float16, torch.bfloat16)
    return tensor.float() if is_half else tensor


def keep_mask(shape, probability, seed, offset):
    """Which elements a dropout keeps. It depends on the generator's state alone."""
    generator = torch.Generator().manual_seed(hash((seed % 2**64, offset)) % 2**32)
    return torch.rand(shape, generator=generator) >= probability


def _model_softmax(name):
    forward, backward = getattr(aten, name), getattr(aten, f"{name}_backward_data")

    @model(name)
    def _(x, dim, half_to_float):
        if half_to_float and x.dtype != torch.float16:
            raise RuntimeError("conversion is supported for Half type only")
        return forward(wide(x), dim, False).to(torch.float32 if half_to_float else x.dtype)

    @model(f"{name}_backward_data")
    def _(grad, output, dim, input_dtype):
        return backward(wide(grad), wide(output), dim, wide(grad).dtype).to(input_dtype)


_model_softmax("_softmax")
_model_softmax("_log_softmax")


def _narrowed(gradients, *likes):
    """Each gradient in its operand's type. A missing operand has the type of the first."""
    types = [(likes[0] if like is None else like).dtype for like in likes]
    return tuple(x if x is None else x.to(t) for x, t in zip(gradients, types, strict=True))


@model("native_layer_norm")
def layer_norm(x, shape, weight, bias, eps):
    for parameter in (weight, bias):
        if parameter is not None and parameter.dtype != x.dtype:
            raise RuntimeError(f"expected scalar type {x.dtype} but found {parameter.dtype}")
    result, mean, rstd = aten.native_layer_norm(wide(x), shape, wide(weight), wide(bias), eps)
    return result.to(x.dtype), mean, rstd


@model("native_layer_norm_backward")
def layer_norm_backward(grad, x, shape, mean, rstd, weight, bias, wanted):
    gradients = aten.native_layer_norm_backward(
        wide(grad), wide(x), shape, mean, rstd, wide(weight), wide(bias), wanted
    )
    return _narrowed(gradients, x, weight, bias)


@model("_fused_rms_norm")
def rms_norm(x, shape, weight, eps):
    axes, full = tuple(range(-len(shape), 0)), wide(x).contiguous()
    eps = torch.finfo(full.dtype).eps if eps is None else eps
    rstd = (full.square().mean(axes, keepdim=True) + eps).rsqrt()
    return (full * rstd * (1 if weight is None else wide(weight))).to(x.dtype), rstd


@model("_fused_rms_norm_backward")
def rms_norm_backward(grad, x, shape, rstd, weight, wanted):
    axes, grad = tuple(range(-len(shape), 0)), wide(grad).contiguous()
    normal, scaled = wide(x).contiguous() * rstd, grad * (1 if weight is None else wide(weight))
    of_x = (scaled - normal * (scaled * normal).mean(axes, keepdim=True)) * rstd
    of_weight = (grad * normal).reshape(-1, *shape).sum(0)
    return _narrowed((of_x if wanted[0] else None, of_weight if wanted[1] else None), x, weight)


for _library in ("cudnn", "miopen"):
    for _overload in ("", ".Tensor"):
        model(f"_use_{_library}_ctc_loss{_overload}")(lambda *_: False)


@model("native_batch_norm")
def batch_norm(x, weight, bias, mean, variance, training, momentum, eps):
    running = wide(mean), wide(variance)
    result, *saved = aten.native_batch_norm(
        wide(x), wide(weight), wide(bias), *running, training, momentum, eps
    )
    if not training:
        saved = running[0].clone(), (running[1] + eps).rsqrt()
    elif mean is not None:
        mean.copy_(running[0])
        variance.copy_(running[1])
    return result.to(x.dtype), *saved


@model("native_batch_norm_backward")
def batch_norm_backward(grad, x, weight, mean, variance, saved_mean, rstd, training, eps, wanted):
    operands = map(wide, (grad, x, weight, mean, variance, saved_mean, rstd))
    gradients = aten.native_batch_norm_backward(*operands, training, eps, wanted)
    return _narrowed(gradients, x, weight, weight)


def _reserve(x, training):
    """cuDNN does not say when it needs one, or what it holds. Here it is a part of the input."""
    is_needed = training and x.dtype == torch.float16 and not x.is_contiguous()
    return x.flatten()[: 8 * is_needed].clone().view(torch.uint8)


@model("cudnn_batch_norm")
def cudnn_batch_norm(x, weight, bias, mean, variance, training, momentum, eps):
    result, *saved = batch_norm(x, weight, bias, mean, variance, training, momentum, eps)
    saved = saved if training else (weight.new_empty(0), weight.new_empty(0))
    return result, *saved, _reserve(x, training)


@model("cudnn_batch_norm_backward")
def cudnn_batch_norm_backward(x, grad, weight, mean, variance, saved_mean, rstd, eps, reserve):
    if not torch.equal(reserve, _reserve(x, True)):
        raise RuntimeError("cuDNN error: the reserve is not the one that the forward filled")
    return batch_norm_backward(
        grad, x, weight, mean, variance, saved_mean, rstd, True, eps, [True] * 3
    )
