"""Loops and index arithmetic over llvmlite's builder, for the hand-scheduled routines."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from llvmlite import ir

I32, I64, F32 = ir.IntType(32), ir.IntType(64), ir.FloatType()
POINTER = ir.PointerType()


def _operator(name: str, reflected: bool = False) -> Callable[[Index, Index | int], Index]:
    def apply(self: Index, other: Index | int) -> Index:
        operands = [self.value, _raw(other)]
        return Index(
            self.builder, getattr(self.builder, name)(*operands[:: -1 if reflected else 1])
        )

    return apply


def _raw(x: Index | int) -> Any:
    return x.value if isinstance(x, Index) else I64(x)


class Index:
    """A 64-bit integer of the generated code."""

    def __init__(self, builder: ir.IRBuilder, value: Any) -> None:
        self.builder, self.value = builder, value

    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("mul")
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __floordiv__, __mod__ = _operator("udiv"), _operator("urem")

    def __lt__(self, other: Index | int) -> Any:
        return self.builder.icmp_signed("<", self.value, _raw(other))

    def __ge__(self, other: Index | int) -> Any:
        return self.builder.icmp_signed(">=", self.value, _raw(other))

    def at_least(self, other: Index | int) -> Index:
        return Index(self.builder, self.builder.select(self < other, _raw(other), self.value))

    def at_most(self, other: Index | int) -> Index:
        return Index(self.builder, self.builder.select(self < other, self.value, _raw(other)))


class Address:
    """A pointer to floats."""

    def __init__(self, builder: ir.IRBuilder, value: Any) -> None:
        self.builder, self.value = builder, value

    def __add__(self, offset: Index | int) -> Address:
        return Address(self.builder, self.builder.gep(self.value, [_raw(offset)], source_etype=F32))

    def load(self, lanes: int = 1) -> Any:
        return self.builder.load(self.value, typ=vector(lanes), align=4)

    def store(self, value: Any) -> None:
        self.builder.store(value, self.value, align=4)


def vector(lanes: int) -> Any:
    return F32 if lanes == 1 else ir.VectorType(F32, lanes)


def zeros(lanes: int) -> Any:
    return ir.Constant(vector(lanes), None)


class Writer:
    """Writes one function. `signature` has `p` for each address and `i` for each index."""

    def __init__(self, module: ir.Module, name: str, signature: str) -> None:
        types = [POINTER if letter == "p" else I64 for letter in signature]
        self.module = module
        self.function = ir.Function(module, ir.FunctionType(ir.VoidType(), types), name)
        self.function.attributes.add("nounwind")
        self.builder = b = ir.IRBuilder(self.function.append_basic_block())
        self.arguments: list[Any] = [
            (Address if letter == "p" else Index)(b, value)
            for letter, value in zip(signature, self.function.args, strict=True)
        ]

    def finish(self) -> ir.Function:
        self.builder.ret_void()
        return self.function

    def call(self, function: ir.Function, *args: Address | Index | int) -> None:
        self.builder.call(function, [I64(x) if isinstance(x, int) else x.value for x in args])

    def scratch(self, count: int) -> Address:
        """Floats on the stack, aligned to a cache line."""
        with self.builder.goto_entry_block():
            memory = self.builder.alloca(ir.ArrayType(F32, count))
        memory.align, memory.type = 64, POINTER
        return Address(self.builder, memory)

    def choose(self, condition: Any, a: Any, b: Any) -> Any:
        if isinstance(a, Address):
            return Address(self.builder, self.builder.select(condition, a.value, b.value))
        return Index(self.builder, self.builder.select(condition, _raw(a), _raw(b)))

    @contextlib.contextmanager
    def loop(
        self, start: Index | int, stop: Index | int, step: int = 1, carried: list[Any] | None = None
    ) -> Iterator[Index]:
        """The body may replace the items of `carried`. Afterwards it holds the last ones."""
        b, carried = self.builder, [] if carried is None else carried
        before = b.block
        test, body, after = (self.function.append_basic_block() for _ in range(3))
        b.branch(test)
        b.position_at_end(test)
        initial = [_raw(start), *carried]
        phis = [b.phi(value.type) for value in initial]
        index, carried[:] = Index(b, phis[0]), phis[1:]
        b.cbranch(index < stop, body, after)
        b.position_at_end(body)
        yield index
        for phi, first, later in zip(phis, initial, [(index + step).value, *carried], strict=True):
            phi.add_incoming(first, before)
            phi.add_incoming(later, b.block)
        b.branch(test)
        b.position_at_end(after)
        carried[:] = phis[1:]

    def _intrinsic(self, name: str, result: Any, *args: Any) -> Any:
        function = self.module.globals.get(name)
        if function is None:
            function = ir.Function(
                self.module, ir.FunctionType(result, [x.type for x in args]), name
            )
        return self.builder.call(function, args)

    def multiply_add(self, a: Any, b: Any, c: Any) -> Any:
        return self._intrinsic(f"llvm.fmuladd.v{c.type.count}f32", c.type, a, b, c)

    def number(self, value: float, lanes: int) -> Any:
        return ir.Constant(vector(lanes), [value] * lanes)

    def larger(self, a: Any, b: Any) -> Any:
        return self.builder.select(self.builder.fcmp_ordered(">", a, b), a, b)

    def any_lane(self, mask: Any) -> Any:
        bits = self.builder.bitcast(mask, ir.IntType(mask.type.count))
        return self.builder.icmp_unsigned("!=", bits, bits.type(0))

    def flag_if_nan(self, flag: Address, x: Any) -> None:
        with self.builder.if_then(self.any_lane(self.builder.fcmp_unordered("uno", x, x))):
            flag.store(I64(1))

    def log(self, scalar: Any) -> Any:
        return self._intrinsic("llvm.log.f32", F32, scalar)

    def exp(self, x: Any) -> Any:
        """For `x` up to 88. It gives zero where the result would be subnormal."""
        b, lanes = self.builder, x.type.count
        integers = ir.VectorType(I32, lanes)
        # Adding 1.5 * 2^23 rounds to an integer, and leaves that in the lowest bits.
        shift = self.number(1.5 * 2**23 + 127, lanes)
        biased = self.multiply_add(x, self.number(1 / math.log(2), lanes), shift)
        n, rest = b.fsub(biased, shift), x
        for piece in (0.693359375, math.log(2) - 0.693359375):
            rest = self.multiply_add(n, self.number(-piece, lanes), rest)
        series = self.number(1 / math.factorial(7), lanes)
        for order in reversed(range(7)):
            series = self.multiply_add(series, rest, self.number(1 / math.factorial(order), lanes))
        power = b.shl(b.bitcast(biased, integers), ir.Constant(integers, [23] * lanes))
        tiny = b.fcmp_ordered("<", x, self.number(-87, lanes))
        return b.select(tiny, zeros(lanes), b.fmul(series, b.bitcast(power, x.type)))

    def prefetch(self, address: Address, locality: int = 3) -> None:
        self._intrinsic(
            "llvm.prefetch.p0", ir.VoidType(), address.value, I32(0), I32(locality), I32(1)
        )

    def load_where(self, address: Address, mask: Any) -> Any:
        """Zero in the other lanes, whose memory is not touched."""
        rest = zeros(mask.type.count)
        name = f"llvm.masked.load.v{mask.type.count}f32.p0"
        return self._intrinsic(name, rest.type, address.value, I32(4), mask, rest)

    def store_where(self, address: Address, value: Any, mask: Any) -> None:
        name = f"llvm.masked.store.v{mask.type.count}f32.p0"
        self._intrinsic(name, ir.VoidType(), value, address.value, I32(4), mask)

    def inside(self, start: Index, size: Index, lanes: int) -> Any:
        """The lanes `i` with `0 <= start + i < size`."""
        b, integers = self.builder, ir.VectorType(I32, lanes)
        first, limit = (self.splat(b.trunc(x.value, I32), lanes) for x in (start, size))
        return b.icmp_unsigned("<", b.add(first, ir.Constant(integers, list(range(lanes)))), limit)

    def shuffle(self, a: Any, b: Any, picks: Sequence[int]) -> Any:
        return self.builder.shuffle_vector(
            a, b, ir.Constant(ir.VectorType(I32, len(picks)), list(picks))
        )

    def splat(self, scalar: Any, lanes: int) -> Any:
        one = self.builder.insert_element(
            ir.Constant(ir.VectorType(scalar.type, lanes), None), scalar, I32(0)
        )
        return self.shuffle(one, one, [0] * lanes)

    def transposed(self, rows: list[Any]) -> list[Any]:
        """Four vectors, with each 4 x 4 block of them transposed."""
        blocks = range(0, rows[0].type.count, 4)
        n = rows[0].type.count

        def mix(a: Any, b: Any, picks: list[int]) -> Any:
            return self.shuffle(a, b, [start + pick for start in blocks for pick in picks])

        low = [mix(rows[i], rows[i + 1], [0, n, 1, n + 1]) for i in (0, 2)]
        high = [mix(rows[i], rows[i + 1], [2, n + 2, 3, n + 3]) for i in (0, 2)]
        return [mix(a, b, [i, i + 1, n + i, n + i + 1]) for a, b in (low, high) for i in (0, 2)]

    def gathered(self, addresses: Sequence[Address]) -> Any:
        """Four floats from each address, as one vector."""
        pieces = [address.load(4) for address in addresses]
        while len(pieces) > 1:
            picks = range(2 * pieces[0].type.count)
            pieces = [
                self.shuffle(a, b, picks) for a, b in zip(pieces[::2], pieces[1::2], strict=True)
            ]
        return pieces[0]

    def integers(self, address: Address, count: int) -> list[Index]:
        b = self.builder
        return [Index(b, b.load((address + 2 * i).value, typ=I64)) for i in range(count)]

    def record(self, address: Address, kind: Any) -> Any:
        """A named tuple of integers, read from memory."""
        return kind(*self.integers(address, len(kind._fields)))

    def address(self, index: Index) -> Address:
        return Address(self.builder, self.builder.inttoptr(index.value, POINTER))
