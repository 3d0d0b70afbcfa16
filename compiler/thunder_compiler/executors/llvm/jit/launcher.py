"""Makes a list of nests into a Python builtin, which allocates the outputs and runs them all.

It writes a plan, which the one native function of `trampoline.py` follows.
"""

from __future__ import annotations

import array
import ctypes
import functools
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from thunder_compiler.errors import CheckFailed
from thunder_compiler.executors import memory
from thunder_compiler.executors.llvm.jit import libraries, trampoline
from thunder_compiler.ir import TensorType
from thunder_compiler.torch_private import native

_METH_FASTCALL = 0x80


class Step(NamedTuple):
    """A step is a call of `function(begin, end, operands)`. An operand is (slot, byte offset)."""

    library: libraries.Library
    function: str
    tasks: int
    grain: int
    operands: Sequence[tuple[int, int]]


@dataclass(frozen=True)
class Unlinked:
    """Stands for a function whose code is still being compiled.

    `link` waits, and gives it. It takes the positions of the outputs that die with the call.
    """

    link: Callable[[Container[int]], Callable[..., Any]]

    def __call__(self, *args: Any) -> Any:
        return self.link(())(*args)

    def then(self, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> Unlinked:
        return Unlinked(lambda internal: wrap(self.link(internal)))


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def launcher(
    inputs: Sequence[type | None],
    tensors: Sequence[TensorType],
    outputs: int,
    steps: Sequence[Step],
    scratch_bytes: int = 0,
    releases_gil: bool = True,
    keep: Any = None,
) -> Unlinked:
    """`inputs` has None for a tensor, and the type of a number. `keep` lives as long as the result.

    A step may have no more operands than there are slots, plus one for each 64 bytes of scratch.
    """
    counts = (len(inputs), len(tensors), outputs, len(steps), scratch_bytes)
    header = trampoline.Header(*counts, releases_gil, id(native.data_ptr), id(CheckFailed))
    words = [*header, *map(trampoline.kind_of, inputs)]
    _library()

    def link(internal: Container[int]) -> Any:
        makers = [memory.maker(t, k < outputs and k not in internal) for k, t in enumerate(tensors)]
        plan = array.array("q", words + [id(part) for maker in makers for part in maker])
        for step in steps:
            plan.extend([step.library[step.function], step.tasks, step.grain, len(step.operands)])
            plan.extend([word for operand in step.operands for word in operand])
        definition, new_builtin = _builtin()
        return new_builtin(definition, (plan.tobytes(), makers, steps, keep), None)

    return Unlinked(link)


@functools.cache
def _library() -> libraries.Library:
    module = trampoline.generate()
    return libraries.load(str(module), ["launch"], list(module.declarations))


@functools.cache
def _builtin() -> tuple[Any, Any]:
    library = _library()
    definition = _MethodDef(b"kernel", library["launch"], _METH_FASTCALL, None)
    for immortal in (library, definition):  # builtins read these until the interpreter is gone
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(immortal))
    signature = ctypes.PYFUNCTYPE(
        ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
    )
    return ctypes.addressof(definition), signature(("PyCFunction_NewEx", ctypes.pythonapi))
