"""Gives torch's operators a CUDA kernel, and says how each one behaves on a GPU."""

import torch

from gpu.simulated import library

_MODEL_KEY = "PrivateUse3"  # as in native/operators.h
_models = torch.library.Library("aten", "IMPL")
_direct = torch.library.Library("aten", "IMPL")

# These have a composite kernel, where a CUDA build has one kernel or one call of cuDNN.
_WHOLE = {"copy_", "convolution", "_convolution", "convolution_backward"}
_NO_LAUNCH = {"empty", "empty_strided", "resize_", "set_", "is_set_to", "_efficientzerotensor"}
_SYNCHRONIZING = {
    *("_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "_ctc_loss"),
    *("_unique", "_unique2", "unique_dim", "unique_consecutive", "unique_dim_consecutive"),
}
# These check their data on the device.
_ASSERTING = {
    *("index", "_index_put_impl_", "index_select", "index_add", "index_copy", "index_fill"),
    *("index_reduce", "gather", "scatter", "scatter_add", "scatter_reduce", "take", "put"),
    *("nll_loss_forward", "nll_loss_backward", "nll_loss2d_forward", "nll_loss2d_backward"),
    *("binary_cross_entropy", "multinomial", "_assert_async", "_embedding_bag"),
    *("_embedding_bag_forward_only", "embedding_dense_backward"),
}
_MIXING_DEVICES = {
    *("copy_", "_foreach_copy_", "_ctc_loss", "_ctc_loss_backward"),
    *("_use_cudnn_ctc_loss", "_use_miopen_ctc_loss"),
}
_HOST_RESULTS = {"_scaled_dot_product_efficient_attention": {2, 3}}  # the seed and the offset


def model(name):
    """Registers a function as the CUDA kernel of an operator, such as "native_dropout".

    It gets CPU tensors that show the device's memory, and returns CPU tensors. It counts as one
    launch, and its temporaries take none of the device's memory. Import its module in `install`.
    """

    def register(function):
        _models.impl(name, function, _MODEL_KEY)
        return function

    return register


def draw(increment):
    """The default generator's seed and Philox offset, for a model. The offset then advances."""
    return library.load().draw(increment)


def install():
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, overload = qualified.partition("::")
        if namespace != "aten" or has_kernel(qualified, "CUDA"):
            continue
        name = overload.partition(".")[0]
        is_foreach = name.startswith("_foreach_") and not overload.endswith("out")
        is_whole = is_foreach or overload in _WHOLE
        if is_whole or has_kernel(qualified, "CPU") or has_kernel(qualified, _MODEL_KEY):
            library.load().add_kernel(
                overload,
                name not in _NO_LAUNCH,
                name in _SYNCHRONIZING,
                name in _ASSERTING or name.removesuffix("_") in _ASSERTING,
                name in _MIXING_DEVICES,
                is_foreach and name.endswith("_"),
                _HOST_RESULTS.get(name, set()),
            )
    _direct.impl("record_stream", lambda tensor, stream: None, "CUDA")
    _allow_storages()


def _allow_storages():
    """The constructor of storages knows CUDA's allocator only in a CUDA build."""
    make = torch._C.StorageBase.__new__

    def new(cls, *args, device=None, **options):
        if device is None or torch.device(device).type != "cuda":
            return make(cls, *args, **options, **({} if device is None else {"device": device}))
        if args and not isinstance(args[0], int):
            return torch.tensor(args[0], dtype=torch.uint8, device=device).untyped_storage()
        return torch.empty(args or 0, dtype=torch.uint8, device=device).untyped_storage()

    torch.UntypedStorage.__new__ = library.load().builtin("torch._C", "__new__", new)
