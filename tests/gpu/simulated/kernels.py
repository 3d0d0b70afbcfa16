"""Stands in for Triton's compiler and the GPU: a launch runs the source in Triton's interpreter."""

import ctypes
import functools
import hashlib
import linecache
import os
import threading
import types
from unittest import mock

import numpy as np

from gpu.simulated import instruments, library
from thunder_compiler.executors.triton import program

# Triton reads this setting when it is imported, and the product must not see it.
with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
    import triton.language as tl
    from triton import knobs
    from triton.runtime import interpreter

    from gpu.simulated import shortcuts
    from thunder_compiler.executors.triton import interpreter as completion

_ALIGNMENT = 16
_MOST_PARAMETER_BYTES = 4096
_ASSERTION = "device-side assert triggered"
_NUMBERS = {"fp64": np.float64, "fp32": np.float32, "i64": np.int64, "i32": np.int32}
_device = library.load()
_builder = interpreter.interpreter_builder
_kernels = []
_compiling = threading.Lock()


class KernelFault(Exception):
    pass


def install():
    program.compile_kernel = _compile
    _device.on_launch(_launch)
    knobs.propagate_env = False
    knobs.runtime.interpret = True
    _check_accesses()
    shortcuts.install()
    # Triton's own launcher would interpret on copies in the host's memory.
    interpreter.GridExecutor._init_args_hst = lambda self, args, kwargs: (args, kwargs)
    interpreter.GridExecutor._restore_args_dev = lambda *_: None


class Kernel:
    def __init__(self, spec, unaligned):
        file = f"<simulated {hashlib.sha256(spec.source.encode()).hexdigest()[:16]}>"
        linecache.cache[file] = (len(spec.source), None, spec.source.splitlines(True), file)
        namespace = {"__name__": "simulated_kernel"}
        exec(compile(spec.source, file, "exec"), namespace)
        completion.complete(namespace)
        self.function, self.warps = namespace["kernel"], spec.warps
        self.types = [tl.str_to_ty(kind, None) for kind in spec.signature]
        self.words = [np.dtype(_NUMBERS.get(kind, np.uint64)) for kind in spec.signature]
        self.aligned = [k for k, t in enumerate(self.types) if t.is_ptr() and k not in unaligned]
        if sum(word.itemsize for word in self.words) > _MOST_PARAMETER_BYTES:
            raise RuntimeError(f"A kernel's parameters must fit in {_MOST_PARAMETER_BYTES} bytes")

    def read(self, parameters):
        """The values of the arguments, which the driver copies when it is called."""
        addresses = (ctypes.c_void_p * len(self.words)).from_address(parameters)
        return [
            np.frombuffer(ctypes.string_at(address, word.itemsize), word)
            for address, word in zip(addresses, self.words, strict=True)
        ]

    def run(self, grid, values):
        def programs():
            arguments = [
                tl.tensor(interpreter.TensorHandle(value.copy(), type), type)
                for value, type in zip(values, self.types, strict=True)
            ]
            _builder.set_grid_dim(*grid)
            # A GPU promises no order, so a kernel that needs the plain one should fail.
            for index in reversed(list(np.ndindex(grid))):
                _builder.set_grid_idx(*index)
                self.function(*arguments)

        try:
            for k in self.aligned:
                if values[k][0] % _ALIGNMENT:
                    raise KernelFault(f"misaligned address in parameter {k}")
            # Triton's own launcher wants tensors. This entry has its form, and takes addresses.
            completion.launch({(grid[0],): programs}, grid[0], [])
        except Exception as error:
            if _ASSERTION not in str(error):
                instruments.faults.append(str(error))
                raise
            _device.report_assertion(str(error))


@functools.cache
def _compile(spec, unaligned, capability, *_):
    with _compiling:
        _kernels.append(Kernel(spec, unaligned))
        return types.SimpleNamespace(
            asm={"cubin": b"%d" % len(_kernels)},
            metadata=types.SimpleNamespace(name="kernel", num_warps=spec.warps, shared=0),
        )


def _launch(number, grid, threads, stream, parameters):
    kernel = _kernels[number - 1]
    if 0 in grid or threads != 32 * kernel.warps:
        raise KernelFault(f"invalid argument: a grid of {grid} with {threads} threads")
    if stream != _device.current_stream():  # On a GPU this would be a race with torch's kernels.
        raise KernelFault("the kernel is launched on a stream that is not the current one")
    _device.submit(stream, functools.partial(kernel.run, grid, kernel.read(parameters)))


def _check_accesses():
    def checked(access, mask_position):
        def run(*args, **kwargs):
            pointers = next(x for x in args if isinstance(x, interpreter.TensorHandle))
            _check(pointers, args[mask_position].data)
            return access(*args, **kwargs)

        return run

    _builder.create_masked_load = checked(_builder.create_masked_load, 1)
    _builder.create_masked_store = checked(_builder.create_masked_store, 2)
    _builder.create_atomic_rmw = checked(_builder.create_atomic_rmw, 3)


def _check(pointers, mask):
    addresses = pointers.data[mask.astype(bool, copy=False)]
    if not addresses.size:
        return
    size = max(1, pointers.get_element_ty().primitive_bitwidth // 8)
    low, high = int(addresses.min()), int(addresses.max())
    if not _device.is_reachable(low, high - low + size):
        raise KernelFault(f"illegal memory access: {low:#x} to {high:#x} is not in one allocation")
