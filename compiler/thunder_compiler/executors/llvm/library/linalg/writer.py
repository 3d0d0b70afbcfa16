"""Indices, addresses and nested loops for the hand-scheduled routines, which work on any sizes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from thunder_compiler.executors.llvm.builder import Function, Vector, concatenated


@dataclass(eq=False)
class _Scalar:
    type: ClassVar[str]
    code: Function
    text: str

    def __str__(self) -> str:
        return f"{self.type} {self.text}"


class Condition(_Scalar):
    type = "i1"

    def __and__(self, other: Condition) -> Condition:
        return Condition(self.code, self.code.let(f"and {self}, {other.text}"))

    def __invert__(self) -> Condition:
        return Condition(self.code, self.code.let(f"xor {self}, true"))

    def select(self, a: Any, b: Any) -> Any:
        """Of two indices, addresses or vectors."""
        a, b = (Index(self.code, str(x)) if isinstance(x, int) else x for x in (a, b))
        return replace(a, text=self.code.let(f"select {self}, {a}, {b}"))


def _operator(name: str, reflected: bool = False) -> Callable[[Index, Index | int], Index]:
    def apply(self: Index, other: Index | int) -> Index:
        a, b = (_text(other), self.text) if reflected else (self.text, _text(other))
        return Index(self.code, self.code.let(f"{name} i64 {a}, {b}"))

    return apply


def _text(x: Index | int) -> str:
    return x.text if isinstance(x, Index) else str(x)


class Index(_Scalar):
    type = "i64"
    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("mul")
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __floordiv__, __mod__ = _operator("udiv"), _operator("urem")

    def __lt__(self, other: Index | int) -> Condition:
        return Condition(self.code, self.code.let(f"icmp slt {self}, {_text(other)}"))

    def __ge__(self, other: Index | int) -> Condition:
        return Condition(self.code, self.code.let(f"icmp sge {self}, {_text(other)}"))

    def at_least(self, other: Index | int) -> Index:
        return (self < other).select(other, self)

    def at_most(self, other: Index | int) -> Index:
        return (self < other).select(self, other)

    def as_address(self) -> Address:
        return Address(self.code, self.code.let(f"inttoptr {self} to ptr"))

    def inside(self, size: Index, lanes: int) -> Vector:
        """The lanes `i` with `0 <= self + i < size`."""
        first, limit = (
            _spread(self.code, "i32", [self.code.let(f"trunc {x} to i32")]).shuffle([0] * lanes)
            for x in (self, size)
        )
        return (first + self.code.constants("i32", range(lanes))).compare("ult", limit)


class Address(_Scalar):
    """Of floats, or of a function."""

    type = "ptr"

    def __add__(self, offset: Index | int) -> Address:
        if isinstance(offset, int) and not offset:
            return self
        return Address(
            self.code, self.code.let(f"getelementptr float, {self}, i64 {_text(offset)}")
        )

    def load(self, lanes: int = 1) -> Vector:
        text = self.code.let(f"load <{lanes} x float>, {self}, align 4")
        return Vector(self.code, "float", lanes, text)

    def store(self, value: Vector) -> None:
        self.code.do(f"store {value}, {self}, align 4")

    def splat(self, lanes: int) -> Vector:
        return elements([self]).shuffle([0] * lanes)

    def load_where(self, mask: Vector) -> Vector:
        """Zero in the other lanes, whose memory is not touched."""
        rest = self.code.constant("float", mask.lanes, 0)
        args = [("ptr", self.text), ("i32", "4"), (mask.type, mask.text), (rest.type, rest.text)]
        return rest.named(self.code.call(rest.type, f"llvm.masked.load.v{mask.lanes}f32.p0", *args))

    def store_where(self, value: Vector, mask: Vector) -> None:
        args = [(value.type, value.text), ("ptr", self.text), ("i32", "4"), (mask.type, mask.text)]
        self.code.call("void", f"llvm.masked.store.v{mask.lanes}f32.p0", *args)

    def prefetch(self, locality: int = 3) -> None:
        hints = [("i32", "0"), ("i32", str(locality)), ("i32", "1")]
        self.code.call("void", "llvm.prefetch.p0", ("ptr", self.text), *hints)

    def integers(self, count: int) -> list[Index]:
        return [Index(self.code, self.code.let(f"load i64, {self + 2 * i}")) for i in range(count)]

    def record(self, kind: Any) -> Any:
        """A named tuple of integers."""
        return kind(*self.integers(len(kind._fields)))


def _spread(code: Function, element: str, numbers: Sequence[str]) -> Vector:
    whole = Vector(code, element, max(len(numbers), 4), "poison")
    for lane, number in enumerate(numbers):
        whole = whole.made(f"insertelement {whole}, {element} {number}, i32 {lane}")
    return whole


def elements(addresses: Sequence[Address]) -> Vector:
    """One float from each address, in the first lanes."""
    code = addresses[0].code
    return _spread(code, "float", [code.let(f"load float, {address}") for address in addresses])


def quartets(addresses: Sequence[Address]) -> Vector:
    """Four floats from each address, as one vector."""
    return concatenated([address.load(4) for address in addresses])


def transposed(rows: Sequence[Vector]) -> list[Vector]:
    """Four vectors, with each 4 x 4 block of them transposed."""
    n = rows[0].lanes

    def mix(a: Vector, b: Vector, picks: list[int]) -> Vector:
        return a.shuffle([start + pick for start in range(0, n, 4) for pick in picks], b)

    low = [mix(rows[i], rows[i + 1], [0, n, 1, n + 1]) for i in (0, 2)]
    high = [mix(rows[i], rows[i + 1], [2, n + 2, 3, n + 3]) for i in (0, 2)]
    return [mix(a, b, [i, i + 1, n + i, n + i + 1]) for a, b in (low, high) for i in (0, 2)]


@dataclass
class Module:
    definitions: list[str] = field(default_factory=list)
    declarations: dict[str, None] = field(default_factory=dict)

    def __str__(self) -> str:
        return "\n".join([*self.definitions, *self.declarations, ""])


class Writer(Function):
    """Writes one function. `signature` has `p` for each address and `i` for each index."""

    def __init__(self, module: Module, name: str, signature: str) -> None:
        super().__init__()
        self._module, self._name, self.declarations = module, name, module.declarations
        self.arguments: list[Any] = [
            (Address if letter == "p" else Index)(self, f"%arg{k}")
            for k, letter in enumerate(signature)
        ]

    def finish(self) -> Address:
        self.do("ret void")
        signature = f"void @{self._name}({', '.join(map(str, self.arguments))})"
        self._module.definitions.append(self.definition(signature))
        return Address(self, f"@{self._name}")

    def run(self, function: Address, *args: Address | Index | int) -> None:
        texts = [f"i64 {x}" if isinstance(x, int) else str(x) for x in args]
        self.do(f"call void {function.text}({', '.join(texts)})")

    def number(self, value: float, lanes: int) -> Vector:
        return self.constant("float", lanes, value)

    def scratch(self, count: int) -> Address:
        """Floats on the stack, aligned to a cache line."""
        return Address(self, self.stack(4 * count))

    def zeros(self, count: int) -> Address:
        memory = self.scratch(count)
        memory.store(self.number(0, count))
        return memory

    def when(self, condition: Condition) -> contextlib.AbstractContextManager[None]:
        return self.only_if(condition.text)

    def flag_if_nan(self, flag: Address, x: Vector) -> None:
        with self.only_if(x.is_nan().any()):
            self.do(f"store i64 1, {flag}")

    @contextlib.contextmanager
    def each(
        self, start: Index | int, stop: Index | int, step: int = 1, carried: list[Any] | None = None
    ) -> Iterator[Index]:
        """A loop of any length. The body may replace the items of `carried`."""
        carried = [] if carried is None else carried
        before, head = self.block, self.name("each")
        initial = [Index(self, _text(start)), *carried]
        phis = [replace(value, text="%" + self.name("carried")) for value in initial]
        self.do(f"br label %{head}")
        self.start(head)
        top, index, carried[:] = len(self.lines), phis[0], phis[1:]
        self.do(f"br {index < stop}, label %{head}.body, label %{head}.end")
        self.start(f"{head}.body")
        yield index
        self.lines[top:top] = [
            f"  {phi.text} = phi {phi.type} [{first.text}, %{before}], [{last.text}, %{self.block}]"
            for phi, first, last in zip(phis, initial, [index + step, *carried], strict=True)
        ]
        self.do(f"br label %{head}")
        self.start(f"{head}.end")
        carried[:] = phis[1:]
