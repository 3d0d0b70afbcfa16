"""Makes a list of nests into a Python builtin, which allocates the outputs and runs them all.

One native function serves every kernel. It follows a plan, which is an array of 64-bit words:

    inputs, tensors, outputs, steps, scratch bytes, whether to release the GIL,
    `Tensor.data_ptr`, the exception for a failed check,
    for each input: 0 for a tensor, 1 for a float, 2 for an integer
    for each tensor: a callable that makes it, and its arguments
    for each step: function, iterations, grain, operands, and for each of those: slot, byte offset

Slots hold the inputs, the tensors and the scratch memory. The first tensors are the outputs.
"""

from __future__ import annotations

import array
import ctypes
import functools
import re
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from thunder_compiler.errors import CheckFailed
from thunder_compiler.executors import memory
from thunder_compiler.executors.llvm.jit import libraries
from thunder_compiler.ir import TensorType
from thunder_compiler.torch_private import native

_METH_FASTCALL = 0x80

_IR = """
declare ptr @PyTuple_GetItem(ptr, i64)
declare ptr @PyTuple_GetSlice(ptr, i64, i64)
declare ptr @PyTuple_New(i64)
declare i32 @PyTuple_SetItem(ptr, i64, ptr)
declare ptr @PyBytes_AsString(ptr)
declare ptr @PyObject_CallOneArg(ptr, ptr)
declare ptr @PyObject_CallObject(ptr, ptr)
declare i64 @PyLong_AsLongLong(ptr)
declare i64 @PyLong_AsUnsignedLongLong(ptr)
declare double @PyFloat_AsDouble(ptr)
declare ptr @PyErr_Occurred()
declare void @PyErr_SetNone(ptr)
declare i32 @PyErr_BadArgument()
declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)
declare void @Py_DecRef(ptr)
declare i32 @torch_parallel_for(i64, i64, i64, ptr, ptr)

; The address of a tensor's data, or 0 with an exception.
define internal i64 @address(ptr %data_ptr, ptr %tensor) nounwind {
  %number = call ptr @PyObject_CallOneArg(ptr %data_ptr, ptr %tensor)
  %failed = icmp eq ptr %number, null
  br i1 %failed, label %none, label %found
found:
  %address = call i64 @PyLong_AsUnsignedLongLong(ptr %number)
  call void @Py_DecRef(ptr %number)
  %empty = icmp eq i64 %address, 0
  br i1 %empty, label %no_memory, label %done
done:
  ret i64 %address
no_memory:
  call i32 @PyErr_BadArgument()
  ret i64 0
none:
  ret i64 0
}

; Returns whether every check held.
define internal i1 @run(ptr %first, i64 %steps, ptr %slots, ptr %operands) nounwind {
entry:
  store i64 0, ptr %operands
  br label %step
step:
  %left = phi i64 [%steps, %entry], [%fewer, %ran]
  %at = phi ptr [%first, %entry], [%pair, %ran]
  %function = load ptr, %at[0]
  %tasks = load i64, %at[1]
  %grain = load i64, %at[2]
  %count = load i64, %at[3]
  %pairs = getelementptr i64, ptr %at, i64 4
  br label %operand
operand:
  %k = phi i64 [0, %step], [%k1, %fetch]
  %pair = phi ptr [%pairs, %step], [%next_pair, %fetch]
  %more = icmp ult i64 %k, %count
  br i1 %more, label %fetch, label %ready
fetch:
  %slot = load i64, %pair[0]
  %offset = load i64, %pair[1]
  %base = load i64, %slots[%slot]
  %value = add i64 %base, %offset
  %k1 = add i64 %k, 1
  %to = getelementptr i64, ptr %operands, i64 %k1
  store i64 %value, ptr %to
  %next_pair = getelementptr i64, ptr %pair, i64 2
  br label %operand
ready:
  %shared = icmp ult i64 %grain, %tasks
  br i1 %shared, label %together, label %alone
together:
  call i32 @torch_parallel_for(i64 0, i64 %tasks, i64 %grain, ptr %function, ptr %operands)
  br label %ran
alone:
  call void %function(i64 0, i64 %tasks, ptr %operands)
  br label %ran
ran:
  %flag = load i64, ptr %operands
  %held = icmp eq i64 %flag, 0
  %fewer = sub i64 %left, 1
  %unfinished = icmp ne i64 %fewer, 0
  %again = and i1 %held, %unfinished
  br i1 %again, label %step, label %done
done:
  ret i1 %held
}

define ptr @launch(ptr %self, ptr %args, i64 %given) nounwind {
entry:
  %bytes = call ptr @PyTuple_GetItem(ptr %self, i64 0)
  %plan = call ptr @PyBytes_AsString(ptr %bytes)
  %inputs = load i64, %plan[0]
  %tensors = load i64, %plan[1]
  %outputs = load i64, %plan[2]
  %steps = load i64, %plan[3]
  %scratch_bytes = load i64, %plan[4]
  %is_long = load i64, %plan[5]
  %data_ptr = load ptr, %plan[6]
  %exception = load ptr, %plan[7]
  %kinds = getelementptr i64, ptr %plan, i64 8
  %makers = getelementptr i64, ptr %kinds, i64 %inputs
  %last = add i64 %inputs, %tensors
  %slot_count = add i64 %last, 1
  %slots = alloca i64, i64 %slot_count
  %scratch_slots = lshr i64 %scratch_bytes, 6
  %operand_count = add i64 %slot_count, %scratch_slots
  %operands = alloca i64, i64 %operand_count
  %scratch = alloca i8, i64 %scratch_bytes, align 64
  %scratch_slot = getelementptr i64, ptr %slots, i64 %last
  store ptr %scratch, ptr %scratch_slot
  %fits = icmp eq i64 %given, %inputs
  br i1 %fits, label %input, label %miscounted
miscounted:
  call i32 @PyErr_BadArgument()
  ret ptr null

input:
  %i = phi i64 [0, %entry], [%i1, %got]
  %more_inputs = icmp ult i64 %i, %inputs
  br i1 %more_inputs, label %convert, label %allocate
convert:
  %arg = load ptr, %args[%i]
  %kind = load i64, %kinds[%i]
  switch i64 %kind, label %tensor [i64 1, label %float  i64 2, label %integer]
tensor:
  %data = call i64 @address(ptr %data_ptr, ptr %arg)
  %no_data = icmp eq i64 %data, 0
  br i1 %no_data, label %error, label %got
float:
  %real = call double @PyFloat_AsDouble(ptr %arg)
  %real_bits = bitcast double %real to i64
  br label %number
integer:
  %whole = call i64 @PyLong_AsLongLong(ptr %arg)
  br label %number
number:
  %bits = phi i64 [%real_bits, %float], [%whole, %integer]
  %raised = call ptr @PyErr_Occurred()
  %is_number = icmp eq ptr %raised, null
  br i1 %is_number, label %got, label %error
got:
  %word = phi i64 [%data, %tensor], [%bits, %number]
  %input_slot = getelementptr i64, ptr %slots, i64 %i
  store i64 %word, ptr %input_slot
  %i1 = add i64 %i, 1
  br label %input

allocate:
  %all = call ptr @PyTuple_New(i64 %tensors)
  %no_tuple = icmp eq ptr %all, null
  br i1 %no_tuple, label %error, label %output
output:
  %j = phi i64 [0, %allocate], [%j1, %made]
  %maker = phi ptr [%makers, %allocate], [%next_maker, %made]
  %more_tensors = icmp ult i64 %j, %tensors
  br i1 %more_tensors, label %make, label %start
make:
  %callable = load ptr, %maker[0]
  %arguments = load ptr, %maker[1]
  %new = call ptr @PyObject_CallObject(ptr %callable, ptr %arguments)
  %no_tensor = icmp eq ptr %new, null
  br i1 %no_tensor, label %release, label %made
made:
  call i32 @PyTuple_SetItem(ptr %all, i64 %j, ptr %new)
  %memory = call i64 @address(ptr %data_ptr, ptr %new)
  %position = add i64 %inputs, %j
  %tensor_slot = getelementptr i64, ptr %slots, i64 %position
  store i64 %memory, ptr %tensor_slot
  %j1 = add i64 %j, 1
  %next_maker = getelementptr i64, ptr %maker, i64 2
  %no_memory = icmp eq i64 %memory, 0
  br i1 %no_memory, label %release, label %output

start:
  %is_short = icmp eq i64 %is_long, 0
  br i1 %is_short, label %short, label %long
short:
  %short_held = call i1 @run(ptr %maker, i64 %steps, ptr %slots, ptr %operands)
  br i1 %short_held, label %finish, label %fail
long:
  %thread = call ptr @PyEval_SaveThread()
  %long_held = call i1 @run(ptr %maker, i64 %steps, ptr %slots, ptr %operands)
  call void @PyEval_RestoreThread(ptr %thread)
  br i1 %long_held, label %finish, label %fail
finish:
  %returned = call ptr @PyTuple_GetSlice(ptr %all, i64 0, i64 %outputs)
  call void @Py_DecRef(ptr %all)
  ret ptr %returned
fail:
  call void @Py_DecRef(ptr %all)
  call void @PyErr_SetNone(ptr %exception)
  ret ptr null
release:
  call void @Py_DecRef(ptr %all)
  br label %error
error:
  ret ptr null
}
"""


class Step(NamedTuple):
    """One call of `function(begin, end, operands)`, whose operands are (slot, byte offset)."""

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
    is_long: bool = True,
    keep: Any = None,
) -> Unlinked:
    """`inputs` has None for a tensor, and the type of a number. `keep` lives as long as the result.

    A step may have no more operands than there are slots, plus one for each 64 bytes of scratch.
    """
    words = [len(inputs), len(tensors), outputs, len(steps), scratch_bytes, is_long]
    words += [id(native.data_ptr), id(CheckFailed)]
    words += [0 if kind is None else 1 if kind is float else 2 for kind in inputs]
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
    # In the text above, `%x = load T, %array[k]` stands for an address and a load from it.
    ir = re.sub(
        r"(%\w+) = load (\w+), (%\w+)\[(.+)\]",
        r"\1.at = getelementptr i64, ptr \3, i64 \4\n  \1 = load \2, ptr \1.at",
        _IR,
    )
    return libraries.load(ir, ["launch"], re.findall(r"declare \w+ @(\w+)", ir))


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
