"""Writes a loop nest as a Triton kernel."""

import math
from collections.abc import Iterable

import torch

from thunder_compiler.executors.gpu.numbers import convert
from thunder_compiler.executors.triton import operations
from thunder_compiler.executors.triton.tiling import Axis, Tiling
from thunder_compiler.fusion.nests import EFFECTS, REDUCTIONS, Access, Nest, Node
from thunder_compiler.ir import Value

IMPORTS = """\
import triton
import triton.language as tl
from triton.language.extra import libdevice
"""
_INDENT = "    "
_FAILED = "an index, a class or a probability is out of range"
_INT32_LIMIT = 2**31 - 2**16  # with room for the overhang of a ragged block


def kernel_source(name: str, nest: Nest, tiling: Tiling) -> str:
    """A function of `nest.operands`, for `tiling.programs` programs. It depends on no name."""
    parameters = [
        text if value.is_tensor else f"{text}: {operations.type_name(parameter_type(value))}"
        for value, text in _names(nest).items()
    ]
    lines = "".join(f"{_INDENT}{x}\n" for x in ["program = tl.program_id(0)", *body(nest, tiling)])
    return f"@triton.jit\ndef {name}({', '.join(parameters)}):\n{lines}"


def body(nest: Nest, tiling: Tiling) -> list[str]:
    """The statements of one program, whose number is the int32 `program`. They only read that.

    The operand at position `k` is called `pk` if it is a tensor, and else `sk`.
    """
    return _Writer(nest, tiling).write()


def preamble(nests: Iterable[Nest]) -> str:
    """What the kernels of these nests need before them."""
    nodes = [node for nest in nests for node in nest.nodes]
    used = {n.op for n in nodes if n.dtype.is_floating_point or n.op not in REDUCTIONS}
    return "\n".join([IMPORTS, *(text for op, text in operations.HELPERS.items() if op in used)])


def parameter_type(number: Value) -> torch.dtype:
    return torch.float64 if number.type is float else torch.int64


def _names(nest: Nest) -> dict[Value, str]:
    return {value: f"{'p' if value.is_tensor else 's'}{k}" for k, value in enumerate(nest.operands)}


class _Writer:
    def __init__(self, nest: Nest, tiling: Tiling) -> None:
        self.nest = nest
        self.tiling = tiling
        self.operands = _names(nest)
        self.lines: list[str] = []
        self._indent = ""
        self._known: set[int] = set()
        self._axes: list[tuple[Axis, ...]] = []  # along which each node's tile extends
        for node in nest.nodes:
            self._axes.append(self._axes_of(node))
        accesses = [node.detail for node in nest.nodes if type(node.detail) is Access]
        reach = [abs(end) for access in accesses for end in access.span(nest.sizes)]
        self._is_wide = max(nest.rows, nest.row_length, *reach) >= _INT32_LIMIT
        self._in_place = not {n.detail.buffer for n in nest.loads}.isdisjoint(
            n.detail.buffer for n in nest.stores
        )

    def write(self) -> list[str]:
        axes, nodes = self.tiling.axes, self.nest.nodes
        program = self._widened("program")
        if len(axes) == 1 or self.tiling.has_row:
            self._index(axes[0], f"{program} * {axes[0].block}")
        else:
            self._index(axes[0], f"{program} // {axes[1].blocks} * {axes[0].block}")
            self._index(axes[1], f"{program} % {axes[1].blocks} * {axes[1].block}")
        stores = [k for k, node in enumerate(nodes) if node.op in EFFECTS]
        if self.tiling.is_looped:
            self._sweeps(stores)
        else:
            if self.tiling.has_row:
                self._index(axes[1], "")
            # All loads first, so that they are in flight together.
            self._compute(k for k, node in enumerate(nodes) if node.op == "load" and not node.args)
            self._store(stores)
        return self.lines

    def _sweeps(self, stores: list[int]) -> None:
        """One loop over the row for each stage of reductions; stores go in the last."""
        row, nodes, phases = self.tiling.axes[1], self.nest.nodes, self.nest.phases()
        along = [k for k in stores if row in self._axes[k]]
        last = max([phases[k] for k in along] + [max(phases) - 1])
        for phase in range(last + 1):
            self._compute(
                k
                for k, node in enumerate(nodes)
                if phases[k] <= phase and row not in self._axes[k] and node.op not in EFFECTS
            )
            ending = [
                k for k, n in enumerate(nodes) if n.op in REDUCTIONS and phases[k] == phase + 1
            ]
            self._sweep(ending, along if phase == last else [])
        self._store([k for k in stores if k not in along])

    def _sweep(self, reductions: list[int], stores: list[int]) -> None:
        row, nodes = self.tiling.axes[1], self.nest.nodes
        types = {k: operations.accumulator(nodes[k].dtype) for k in reductions}
        for k, dtype in types.items():
            start = operations.identity(nodes[k].op, dtype)
            self._line(f"total{k} = tl.broadcast_to({start}, {self._shape(self.tiling.axes)})")
        self._line(f"for step in range({row.blocks}):")
        outside, self._known, self._indent = self._known, set(self._known), _INDENT
        block = operations.number(row.block, torch.int64) if self._is_wide else row.block
        self._index(row, f"{block} * step")
        for k, dtype in types.items():
            self._compute(nodes[k].args)
            operands = [f"total{k}", self._summand(k)]
            combiner = operations.COMBINERS[nodes[k].op]
            self._line(f"total{k} = {operations.pointwise(combiner, operands, dtype, dtype)}")
        self._store(stores)
        self._known, self._indent = outside | set(reductions), ""
        for k in reductions:
            self._line(f"v{k} = {self._reduced(nodes[k], f'total{k}')}")

    def _store(self, stores: list[int]) -> None:
        self._compute(self.nest.nodes[k].args[0] for k in stores)
        if stores and self._in_place:
            # The thread that stores an element need not be the only one that loads it.
            self._line("tl.debug_barrier()")
        for k in stores:
            node, axes = self.nest.nodes[k], self._axes[k]
            if node.op == "require":
                self._line(f'tl.device_assert(v{node.args[0]}, "{_FAILED}"{self._mask(axes)})')
                continue
            address = self._address(node, axes)
            self._line(f"tl.store({address}, v{node.args[0]}{self._mask(axes)})")

    def _compute(self, wanted: Iterable[int]) -> None:
        needed = set(wanted) - self._known
        for k in reversed(range(max(needed, default=-1) + 1)):
            if k in needed:
                needed.update(arg for arg in self.nest.nodes[k].args if arg not in self._known)
        for k in sorted(needed):
            self._line(f"v{k} = {self._expression(k)}")
        self._known |= needed

    def _expression(self, k: int) -> str:
        node, axes = self.nest.nodes[k], self._axes[k]
        if node.op == "load":
            return f"tl.load({self._address(node, axes)}{self._mask(axes)})"
        if node.op == "index":
            if not axes:
                return operations.number(node.detail.offset, node.dtype)
            return (
                f"({' + '.join(self._terms(node.detail))}).to({operations.type_name(node.dtype)})"
            )
        if node.op == "number":
            return operations.number(convert(node.detail, node.dtype), node.dtype)
        if node.op == "scalar":
            given = parameter_type(node.detail)
            return operations.cast(self.operands[node.detail], given, node.dtype)
        if node.op in REDUCTIONS:
            return self._reduced(node, self._summand(k))
        dtype = self.nest.nodes[node.args[-1]].dtype
        return operations.pointwise(node.op, [f"v{arg}" for arg in node.args], dtype, node.dtype)

    def _summand(self, k: int) -> str:
        """The operand of a reduction as a whole tile, neutral past the end of the row."""
        node, axes = self.nest.nodes[k], self.tiling.axes
        dtype = operations.accumulator(node.dtype)
        text = operations.cast(f"v{node.args[0]}", self.nest.nodes[node.args[0]].dtype, dtype)
        if self._axes[node.args[0]] != axes:
            text = f"tl.broadcast_to({text}, {self._shape(axes)})"
        if axes[1].is_ragged:
            text = f"tl.where(r_mask, {text}, {operations.identity(node.op, dtype)})"
        return text

    def _reduced(self, node: Node, tile: str) -> str:
        dtype = operations.accumulator(node.dtype)
        return operations.cast(operations.reduce(node.op, tile, dtype), dtype, node.dtype)

    def _axes_of(self, node: Node) -> tuple[Axis, ...]:
        if node.op in REDUCTIONS:
            return self.tiling.axes[:1]
        found = {axis for arg in node.args for axis in self._axes[arg]}
        if type(node.detail) is Access:
            found.update(self._moving(node.detail))
        return tuple(axis for axis in self.tiling.axes if axis in found)

    def _moving(self, access: Access) -> tuple[Axis, ...]:
        return tuple(a for a in self.tiling.axes if any(access.strides[k] for k in a.loops))

    def _address(self, node: Node, axes: tuple[Axis, ...]) -> str:
        terms = self._terms(node.detail)
        if node.op == "load":
            terms += [f"v{arg}" for arg in node.args]
        text = self.operands[node.detail.buffer]
        if terms:
            text += f" + ({' + '.join(terms)})" if len(terms) > 1 else f" + {terms[0]}"
        if node.op == "store" and self._moving(node.detail) != axes:
            text = f"tl.broadcast_to({text}, {self._shape(axes)})"
        return text

    def _terms(self, access: Access) -> list[str]:
        """Loops that continue each other in memory make one term, which Triton can vectorize."""
        sizes, strides, terms = self.nest.sizes, access.strides, []
        for axis in self.tiling.axes:
            loops = list(axis.loops)
            while loops:
                first = last = loops.pop(0)
                while loops and strides[last] == strides[loops[0]] * sizes[loops[0]]:
                    last = loops.pop(0)
                if not strides[last]:
                    continue
                below, span = math.prod(sizes[k] for k in loops), math.prod(sizes[first : last + 1])
                term = axis.name + f" // {below}" * (below > 1)
                term += f" % {span}" * (first != axis.loops[0])
                terms.append(term + f" * {strides[last]}" * (strides[last] != 1))
        return terms + [str(access.offset)] * bool(access.offset)

    def _index(self, axis: Axis, start: str) -> None:
        lanes = self._widened(f"tl.arange(0, {axis.block})")
        if len(self.tiling.axes) == 2:
            lanes += "[:, None]" if axis is self.tiling.axes[0] else "[None, :]"
        self._line(f"{axis.name} = {start + ' + ' if start else ''}{lanes}")
        if axis.is_ragged:
            self._line(f"{axis.name}_mask = {axis.name} < {axis.extent}")

    def _mask(self, axes: tuple[Axis, ...]) -> str:
        masks = [f"{axis.name}_mask" for axis in axes if axis.is_ragged]
        return f", {' & '.join(masks)}" if masks else ""

    def _shape(self, axes: tuple[Axis, ...]) -> str:
        return str([axis.block if axis in axes else 1 for axis in self.tiling.axes])

    def _widened(self, text: str) -> str:
        return f"{text}.to(tl.int64)" if self._is_wide else text

    def _line(self, text: str) -> None:
        self.lines.append(self._indent + text)
