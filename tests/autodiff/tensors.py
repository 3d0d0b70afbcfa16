import torch


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)
