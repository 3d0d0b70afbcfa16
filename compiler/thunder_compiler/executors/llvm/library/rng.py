"""Dropout masks from torch's own random stream, many numbers at a time.

Torch draws one number at a time from its Mersenne Twister. This kernel continues the same sequence
with vectors and leaves the generator where torch would. It is compared with torch before it is
first used, because some builds of torch draw in another way.
"""

import ctypes
import functools
import math
import threading
from collections.abc import Iterator

import numpy
import torch

from thunder_compiler.errors import CheckFailed
from thunder_compiler.executors.llvm import machine
from thunder_compiler.executors.llvm.jit import libraries
from thunder_compiler.ir import Kernel, Op, TensorType, Trace, Value, prims
from thunder_compiler.ir.mutation import OnCopy
from thunder_compiler.torch_private import mersenne
from thunder_compiler.torch_private.mersenne import WORDS
from thunder_compiler.torch_private.operators import bind
from thunder_compiler.torch_private.traits import plain_torch

_BERNOULLI = torch.ops.aten.bernoulli_.float
_SMALLEST = 4096  # elements; below that, fetching the generator's state costs more than it saves
_CHUNK = 32768  # elements, whose words stay in the cache
_lock = threading.Lock()


def _all(number: int, type: str = "i32") -> str:
    return "<" + ", ".join([f"{type} {number}"] * (16 if type == "i32" else 8)) + ">"


# `extend` appends `count` words to the first 624. `compare` tempers pairs of words, joins each into
# 53 bits, and tests those against `bound`. Both round `count` up to whole vectors.
_IR = f"""
define void @extend(ptr %words, i64 %count) {{
start:
  br label %loop
loop:
  %i = phi i64 [0, %start], [%next, %loop]
  %at = getelementptr i32, ptr %words, i64 %i
  %at1 = getelementptr i32, ptr %at, i64 1
  %at397 = getelementptr i32, ptr %at, i64 397
  %at624 = getelementptr i32, ptr %at, i64 624
  %first = load <16 x i32>, ptr %at, align 4
  %second = load <16 x i32>, ptr %at1, align 4
  %far = load <16 x i32>, ptr %at397, align 4
  %top = and <16 x i32> %first, {_all(-(1 << 31))}
  %rest = and <16 x i32> %second, {_all((1 << 31) - 1)}
  %joined = or <16 x i32> %top, %rest
  %half = lshr <16 x i32> %joined, {_all(1)}
  %odd = trunc <16 x i32> %second to <16 x i1>
  %twist = select <16 x i1> %odd, <16 x i32> {_all(0x9908B0DF)}, <16 x i32> zeroinitializer
  %twisted = xor <16 x i32> %half, %twist
  %new = xor <16 x i32> %far, %twisted
  store <16 x i32> %new, ptr %at624, align 4
  %next = add i64 %i, 16
  %more = icmp slt i64 %next, %count
  br i1 %more, label %loop, label %done
done:
  ret void
}}

define void @compare(ptr %words, i64 %count, i64 %bound, ptr %mask) {{
start:
  %one = insertelement <8 x i64> poison, i64 %bound, i32 0
  %bounds = shufflevector <8 x i64> %one, <8 x i64> poison, <8 x i32> zeroinitializer
  br label %loop
loop:
  %i = phi i64 [0, %start], [%next, %loop]
  %at = getelementptr i64, ptr %words, i64 %i
  %a = load <16 x i32>, ptr %at, align 4
  %a11 = lshr <16 x i32> %a, {_all(11)}
  %b = xor <16 x i32> %a, %a11
  %b7 = shl <16 x i32> %b, {_all(7)}
  %b7m = and <16 x i32> %b7, {_all(0x9D2C5680)}
  %c = xor <16 x i32> %b, %b7m
  %c15 = shl <16 x i32> %c, {_all(15)}
  %c15m = and <16 x i32> %c15, {_all(0xEFC60000)}
  %d = xor <16 x i32> %c, %c15m
  %d18 = lshr <16 x i32> %d, {_all(18)}
  %e = xor <16 x i32> %d, %d18
  %swapped = shufflevector <16 x i32> %e, <16 x i32> poison,
    <16 x i32> <{", ".join(f"i32 {lane ^ 1}" for lane in range(16))}>
  %wide = bitcast <16 x i32> %swapped to <8 x i64>
  %bits = and <8 x i64> %wide, {_all((1 << 53) - 1, "i64")}
  %below = icmp slt <8 x i64> %bits, %bounds
  %bytes = zext <8 x i1> %below to <8 x i8>
  %to = getelementptr i8, ptr %mask, i64 %i
  store <8 x i8> %bytes, ptr %to, align 1
  %next = add i64 %i, 8
  %more = icmp slt i64 %next, %count
  br i1 %more, label %loop, label %done
done:
  ret void
}}
"""


class _Drawer:
    def __init__(self, target: machine.Machine) -> None:
        self._library = libraries.load(_IR, ["extend", "compare"], machine=target)
        pointer, integer = ctypes.c_void_p, ctypes.c_int64
        self._extend = ctypes.PYFUNCTYPE(None, pointer, integer)(self._library["extend"])
        prototype = ctypes.PYFUNCTYPE(None, pointer, integer, integer, pointer)
        self._compare = prototype(self._library["compare"])
        self._words = numpy.zeros(2 * _CHUNK + 3 * WORDS, numpy.uint32)
        self._address = self._words.ctypes.data

    def __call__(self, type: TensorType, chance: float, generator: torch.Generator) -> torch.Tensor:
        """What `bernoulli_(chance)` puts into a dense tensor of this type, as bool."""
        if not 0 <= chance <= 1:
            raise CheckFailed
        total, words, bound = type.numel, self._words, math.ceil(math.ldexp(chance, 53))
        mask = torch.empty(-(-total // 8) * 8, dtype=torch.bool, device="cpu")
        with _lock:
            state = generator.get_state()
            words[:WORDS], used = mersenne.read(state)
            for start in range(0, total, _CHUNK):
                count = min(_CHUNK, total - start)
                passed = (used + 2 * count - 1) // WORDS * WORDS
                self._extend(self._address, passed)
                self._compare(self._address + 4 * used, count, bound, mask.data_ptr() + start)
                words[:WORDS], used = words[passed : passed + WORDS], used + 2 * count - passed
            mersenne.write(state, words[:WORDS], used)
            generator.set_state(state)
        return mask.as_strided(type.shape, type.strides)


@functools.cache
def _drawer(target: machine.Machine) -> _Drawer | None:
    """None unless it gives torch's numbers, and torch's state afterwards."""
    with plain_torch():
        ours, theirs = torch.Generator().manual_seed(0), torch.Generator().manual_seed(0)
        if not mersenne.has_known_layout(ours.get_state()):
            return None
        drawer, expected = _Drawer(target), torch.empty(_SMALLEST + 1, device="cpu")
        found = drawer(TensorType.of(expected), 0.5, ours)
        same = torch.equal(found, expected.bernoulli_(0.5, generator=theirs).bool())
        return drawer if same and torch.equal(ours.get_state(), theirs.get_state()) else None


def is_draw(op: Op) -> bool:
    return isinstance(op.target, OnCopy) and op.target.operator is _BERNOULLI


def why_not(op: Op, target: machine.Machine) -> str | None:
    type = op.outputs[0].tensor
    if type.device.type != "cpu" or type.dtype not in (torch.float32, torch.bfloat16):
        return "it draws only float32 and bfloat16 masks on the CPU"
    if any(op.target.slots.values()) or not type.is_dense or type.numel < _SMALLEST:
        return "the mask is small, or only a part of a tensor"
    return None if _drawer(target) else "this build of torch draws masks in another way"


def lower(trace: Trace, executor: str, target: machine.Machine) -> Trace:
    """A claimed draw becomes a kernel that gives bool, and a cast that fuses with its readers."""
    draws = {op for op in trace.ops if op.executor == executor and is_draw(op)}
    if not draws:
        return trace
    read = {value for op in trace.ops if op not in draws for value in op.inputs}
    unread = {op.args[0] for op in draws}.difference(read, trace.outputs)

    def lowered(op: Op) -> Iterator[Op]:
        if op in draws:
            type, arguments = op.result.tensor, bind(_BERNOULLI, op.args, op.kwargs)
            generator = arguments["generator"]
            mask = Value("mask", TensorType(type.shape, type.strides, torch.bool, type.device))
            drawer = _drawer(target)
            assert drawer
            fn = functools.partial(drawer, type)
            fn = fn if generator else functools.partial(fn, generator=torch.default_generator)
            kernel = Kernel(f"{executor}_draw", fn, lambda: _IR, "llvm", is_fusion=False)
            args = (arguments["p"], generator) if generator else (arguments["p"],)
            yield Op(kernel, args, {}, mask, op.origin, (op,), executor, op.declined)
            yield Op(prims.cast, (mask, type.dtype), {}, op.result, op.origin, (), executor)
        elif op.name not in ("empty_like", "empty_strided") or op.result not in unread:
            yield op

    return trace.with_ops(new for op in trace.ops for new in lowered(op))
