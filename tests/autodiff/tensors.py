import torch


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def outcome(fn, *args, **kwargs):
    """The result, or the name of the exception's type."""
    try:
        return fn(*args, **kwargs)
    except Exception as error:
        return type(error).__name__
