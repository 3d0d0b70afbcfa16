"""Writes LLVM IR as text. Arithmetic on a `Vector` appends instructions to its function."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Union

BITS = {"i1": 1, "i8": 8, "i16": 16, "i32": 32, "i64": 64, "half": 16, "float": 32, "double": 64}
_FLOATS = ("half", "float", "double")

Operand = Union["Vector", int, float]


class Function:
    """The body of one function, and the declarations that it needs."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.entry: list[str] = []
        self.declarations: dict[str, None] = {}
        self.block = "entry"
        self._count = 0

    def name(self, stem: str = "") -> str:
        self._count += 1
        return f"{stem or 't'}{self._count}"

    def do(self, instruction: str) -> None:
        self.lines.append(f"  {instruction}")

    def let(self, instruction: str) -> str:
        self._count += 1
        self.lines.append(f"  %t{self._count} = {instruction}")
        return f"%t{self._count}"

    def start(self, block: str) -> None:
        self.lines.append(f"{block}:")
        self.block = block

    def stack(self, size: int) -> str:
        name = "%" + self.name("stack")
        self.entry.append(f"  {name} = alloca [{size} x i8], align 64")
        return name

    def call(self, result: str, callee: str, *args: tuple[str, str]) -> str:
        """Each argument is a type and a value."""
        self.declarations[f"declare {result} @{callee}({', '.join(t for t, _ in args)})"] = None
        text = f"call {result} @{callee}({', '.join(f'{t} {v}' for t, v in args)})"
        if result != "void":
            return self.let(text)
        self.do(text)
        return ""

    def constant(self, element: str, lanes: int, number: float) -> Vector:
        return Vector(self, element, lanes, f"splat ({element} {literal(element, number)})")

    def constants(self, element: str, numbers: Sequence[float]) -> Vector:
        items = ", ".join(f"{element} {literal(element, number)}" for number in numbers)
        return Vector(self, element, len(numbers), f"<{items}>")

    def loop(
        self,
        start: str | int,
        stop: str | int,
        step: int,
        carried: Sequence[Vector],
        body: Callable[[str, list[Vector]], list[Vector]],
    ) -> list[Vector]:
        """Run `carried = body(i, carried)` at least once, and while `i` is below `stop`."""
        lanes, carried = [range(v.lanes) for v in carried], [v.rounded_up() for v in carried]
        before, head = self.block, self.name("loop")
        self.do(f"br label %{head}")
        self.start(head)
        counter = "%" + self.name("i")
        inside = [v.named("%" + self.name("carried")) for v in carried]
        top = len(self.lines)
        after = [v.rounded_up() for v in body(counter, list(map(Vector.shuffle, inside, lanes)))]
        following = self.let(f"add nsw i64 {counter}, {step}")
        phis = [(counter, "i64", start, following)]
        rows = zip(inside, carried, after, strict=True)
        phis += [(v.text, v.type, first.text, last.text) for v, first, last in rows]
        self.lines[top:top] = [
            f"  {name} = phi {kind} [{first}, %{before}], [{last}, %{self.block}]"
            for name, kind, first, last in phis
        ]
        more = self.let(f"icmp slt i64 {following}, {stop}")
        self.do(f"br i1 {more}, label %{head}, label %{head}.end")
        self.start(f"{head}.end")
        return list(map(Vector.shuffle, after, lanes))

    @contextmanager
    def only_if(self, condition: str) -> Iterator[None]:
        """What is defined inside cannot be used afterwards."""
        block = self.name("if")
        self.do(f"br i1 {condition}, label %{block}, label %{block}.end")
        self.start(block)
        yield
        self.do(f"br label %{block}.end")
        self.start(f"{block}.end")

    def rarely(
        self, condition: str, body: Callable[[list[Vector]], list[Vector]], usual: Sequence[Vector]
    ) -> list[Vector]:
        """`body(usual) if condition else usual`."""
        lanes, usual = [range(v.lanes) for v in usual], [v.rounded_up() for v in usual]
        before, branch = self.block, len(self.lines)
        with self.only_if(condition):
            values = [v.rounded_up() for v in body(list(map(Vector.shuffle, usual, lanes)))]
            last = self.block
        self.lines[branch] += ', !prof !{!"branch_weights", i32 1, i32 1000}'
        merged = [
            a.made(f"phi {a.type} [{a.text}, %{before}], [{b.text}, %{last}]")
            for a, b in zip(usual, values, strict=True)
        ]
        return list(map(Vector.shuffle, merged, lanes))

    def definition(self, signature: str) -> str:
        # Without these widths, LLVM splits 512-bit vectors on some processors that have them.
        attributes = 'nounwind "min-legal-vector-width"="512" "prefer-vector-width"="512"'
        header = f"define {signature} {attributes} {{"
        return "\n".join([header, "entry:", *self.entry, *self.lines, "}"])

    def module(self, signature: str) -> str:
        return "\n".join([self.definition(signature), *self.declarations, ""])


def literal(element: str, number: Any) -> str:
    if element not in _FLOATS:
        half = 1 << BITS[element] - 1
        return str((int(number) + half) % (2 * half) - half)
    if element == "float":
        (number,) = struct.unpack("f", struct.pack("f", number))
    if float(number).is_integer() and abs(number) < 1e9:
        return f"{number:.1f}"
    return "0x" + struct.pack(">d", number).hex().upper()


def _binary(on_floats: str, on_integers: str, swap: bool = False) -> Any:
    def method(self: Vector, other: Operand) -> Vector:
        a, b = (self.like(other), self) if swap else (self, self.like(other))
        return a.binary(on_floats if self.is_float else on_integers, b)

    return method


def _comparison(on_floats: str, on_integers: str) -> Any:
    return lambda self, other: self.compare(on_floats if self.is_float else on_integers, other)


@dataclass(eq=False, slots=True)
class Vector:
    """Operators treat integers as signed, but `>>` shifts zeros in."""

    code: Function
    element: str
    lanes: int
    text: str

    @property
    def type(self) -> str:
        return f"<{self.lanes} x {self.element}>"

    @property
    def is_float(self) -> bool:
        return self.element in _FLOATS

    @property
    def is_constant(self) -> bool:
        return self.text[0] != "%"

    def __str__(self) -> str:
        return f"<{self.lanes} x {self.element}> {self.text}"

    def named(self, text: str) -> Vector:
        return Vector(self.code, self.element, self.lanes, text)

    def made(self, instruction: str, element: str = "", lanes: int = 0) -> Vector:
        text = self.code.let(instruction)
        return Vector(self.code, element or self.element, lanes or self.lanes, text)

    def like(self, other: Operand) -> Vector:
        if isinstance(other, Vector):
            return other
        return self.code.constant(self.element, self.lanes, other)

    def binary(self, name: str, other: Operand) -> Vector:
        return self.made(f"{name} {self}, {self.like(other).text}")

    def compare(self, how: str, other: Operand) -> Vector:
        kind = "fcmp" if self.is_float else "icmp"
        return self.made(f"{kind} {how} {self}, {self.like(other).text}", "i1")

    __add__ = __radd__ = _binary("fadd", "add")
    __mul__ = __rmul__ = _binary("fmul", "mul")
    __sub__ = _binary("fsub", "sub")
    __rsub__ = _binary("fsub", "sub", swap=True)
    __truediv__ = _binary("fdiv", "")
    __rtruediv__ = _binary("fdiv", "", swap=True)
    __and__ = _binary("", "and")
    __or__ = _binary("", "or")
    __xor__ = _binary("", "xor")
    __lshift__ = _binary("", "shl")
    __rshift__ = _binary("", "lshr")
    __lt__ = _comparison("olt", "slt")
    __le__ = _comparison("ole", "sle")
    __gt__ = _comparison("ogt", "sgt")
    __ge__ = _comparison("oge", "sge")
    equals = _comparison("oeq", "eq")
    differs = _comparison("une", "ne")

    def __neg__(self) -> Vector:
        return self.made(f"fneg {self}") if self.is_float else 0 - self

    def __invert__(self) -> Vector:
        return self ^ -1

    def __abs__(self) -> Vector:
        return self.intrinsic("fabs") if self.is_float else (self < 0).select(-self, self)

    def is_nan(self) -> Vector:
        return self.compare("uno", self)

    def intrinsic(self, name: str, *others: Operand) -> Vector:
        suffix = f"f{BITS[self.element]}" if self.is_float else self.element
        args = [(self.type, self.like(x).text) for x in (self, *others)]
        return self.named(self.code.call(self.type, f"llvm.{name}.v{self.lanes}{suffix}", *args))

    def mad(self, factor: Operand, term: Operand) -> Vector:
        """`self * factor + term`, rounded once where the processor can."""
        return self.intrinsic("fmuladd", factor, term)

    def select(self, a: Operand, b: Operand) -> Vector:
        """Of a condition. One of the two choices must be a vector."""
        like = a if isinstance(a, Vector) else b
        assert isinstance(like, Vector)
        return like.made(f"select {self}, {like.like(a)}, {like.like(b)}")

    def at_least(self, bound: Operand) -> Vector:
        """A NaN stays."""
        return (self < bound).select(bound, self)

    def at_most(self, bound: Operand) -> Vector:
        return (self > bound).select(bound, self)

    def convert(self, how: str, element: str) -> Vector:
        return self.made(f"{how} {self} to <{self.lanes} x {element}>", element)

    def bits(self) -> Vector:
        return self.convert("bitcast", f"i{BITS[self.element]}")

    def as_float(self) -> Vector:
        return self.convert("bitcast", {"i16": "half", "i32": "float"}.get(self.element, "double"))

    def any(self) -> str:
        """Of a condition: whether some lane is true, as a scalar."""
        return self.code.call(
            "i1", f"llvm.vector.reduce.or.v{self.lanes}i1", (self.type, self.text)
        )

    def rounded_up(self) -> Vector:
        """With spare lanes up to a power of two. LLVM takes others to a new block lane by lane."""
        spare = (1 << (self.lanes - 1).bit_length()) - self.lanes
        return self.shuffle([*range(self.lanes), *[-1] * spare])

    def shuffle(self, lanes: Sequence[int], other: Vector | None = None) -> Vector:
        """The listed lanes of `self` and then `other`. A lane listed as -1 is never used."""
        if other is None and list(lanes) == list(range(self.lanes)):
            return self
        if other is None and self.text.startswith("splat"):
            return Vector(self.code, self.element, len(lanes), self.text)
        mask = "zeroinitializer"
        if any(lanes):
            mask = f"<{', '.join([f'i32 {k}' if k >= 0 else 'i32 poison' for k in lanes])}>"
        second = other or self.named("poison")
        instruction = f"shufflevector {self}, {second}, <{len(lanes)} x i32> {mask}"
        return self.made(instruction, lanes=len(lanes))


def concatenated(vectors: Sequence[Vector]) -> Vector:
    if len(vectors) == 1:
        return vectors[0]
    half = 1 << (len(vectors) - 1).bit_length() - 1
    a, b = concatenated(vectors[:half]), concatenated(vectors[half:])
    width = max(a.lanes, b.lanes)
    lanes = [*range(a.lanes), *range(width, width + b.lanes)]
    a, b = (v.shuffle([*range(v.lanes), *[-1] * (width - v.lanes)]) for v in (a, b))
    return a.shuffle(lanes, b)
