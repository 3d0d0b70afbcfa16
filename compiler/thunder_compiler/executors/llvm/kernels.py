"""Turns a region into a kernel: compiles its nests, and lays out its memory."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from thunder_compiler.executors.llvm import machine
from thunder_compiler.executors.llvm.emit import codegen
from thunder_compiler.executors.llvm.jit import libraries
from thunder_compiler.executors.llvm.jit.launcher import Step, launcher
from thunder_compiler.executors.llvm.schedule import staging, tiling
from thunder_compiler.fusion.nests import Access, Nest
from thunder_compiler.fusion.regions import Region
from thunder_compiler.ir import Kernel, Value

_SCRATCH_BYTES = 1 << 15  # on the stack; larger temporaries are tensors
_LONG_WORK = 400_000  # worth releasing the GIL for


class _Compiled:
    """Holds the code of a nest, which serves any operands."""

    def __init__(self, nest: Nest, target: machine.Machine, *choices: Any) -> None:
        self.tiling = tiling.tile(nest, target, *choices)
        self.library = libraries.load(codegen.render(self.tiling), ["nest"], machine=target)
        self.tasks, self.grain = self.tiling.tasks, self.tiling.grain
        self.work = tiling.total_work(nest)

    @functools.cached_property
    def ir(self) -> str:
        """The text is kept only once someone has asked to see it."""
        return codegen.render(self.tiling)


_compiled: weakref.WeakValueDictionary[Any, _Compiled] = weakref.WeakValueDictionary()


def build(region: Region, name: str, target: machine.Machine) -> Kernel:
    nests, temporaries = staging.staged(region)
    tensors, scratch, scratch_bytes = list(region.outputs), {}, 0
    for value in temporaries:
        size = -(-value.tensor.extent * value.tensor.dtype.itemsize // 64) * 64
        if scratch_bytes + size <= _SCRATCH_BYTES:
            scratch[value], scratch_bytes = scratch_bytes, scratch_bytes + size
        else:
            tensors.append(value)
    places = {value: (slot, 0) for slot, value in enumerate([*region.inputs, *tensors])}
    places |= {value: (len(region.inputs) + len(tensors), at) for value, at in scratch.items()}

    steps, codes = [], []
    threads = max(torch.get_num_threads(), 2)
    for nest in nests:
        general, shifts = generalized(nest)
        streamed = _streamed(nest, shifts, tensors) if target.is_x86 else frozenset()
        key = (target, threads, streamed, general.sizes, general.inner, repr(general.nodes))
        code = _compiled.get(key)
        if code is None:
            code = _compiled[key] = _Compiled(general, target, threads, streamed)
        operands = [(places[v][0], places[v][1] + shift) for v, shift in shifts.items()]
        steps.append(Step(code.library, "nest", code.tasks, code.grain, operands))
        codes.append(code)

    types = [value.tensor for value in tensors]
    kinds: list[Any] = [None if value.is_tensor else value.type for value in region.inputs]
    releases_gil = sum(code.work for code in codes) > _LONG_WORK
    fn = launcher(kinds, types, len(region.outputs), steps, scratch_bytes, releases_gil, codes)
    return Kernel(name, fn, lambda: _listing(nests, codes), "llvm", region.boundary)


def _streamed(nest: Nest, shifts: dict[Value, int], new: Sequence[Value]) -> frozenset[int]:
    """Finds the slots of the results that would leave the cache before anything read them.

    Non-temporal stores need not fetch each line first. They must be aligned, which only new
    tensors are known to be.
    """
    moved = {n.detail.buffer: n.detail.buffer.tensor.nbytes for n in nest.loads + nest.stores}
    cache = machine.cache_bytes()
    if math.prod(nest.sizes) * 8 < cache // 2 or sum(moved.values()) < 1.25 * cache:
        return frozenset()
    loaded = {node.detail.buffer for node in nest.loads}
    return frozenset(
        slot
        for slot, (value, shift) in enumerate(shifts.items(), 1)
        if value in new and value not in loaded and moved[value] >= cache // 4 and shift % 64 == 0
    )


def generalized(nest: Nest) -> tuple[Nest, dict[Value, int]]:
    """Gives the nest with slots for operands, and the byte offset to add to each one's address.

    Nests that differ only in their tensors, or in where they start in them, then share code.
    """
    slots = {value: slot for slot, value in enumerate(nest.operands, 1)}
    starts: dict[Value, int] = {}
    nodes = []
    for node in nest.nodes:
        if node.op == "scalar":
            node = node._replace(detail=slots[node.detail])
        elif node.op in ("load", "store"):
            buffer, offset, strides = node.detail
            offset -= starts.setdefault(buffer, offset)
            node = node._replace(detail=Access(slots[buffer], offset, strides))
        nodes.append(node)
    shifts = {v: starts[v] * v.tensor.dtype.itemsize if v.is_tensor else 0 for v in slots}
    return Nest(nest.sizes, nest.inner, tuple(nodes)), shifts


def _listing(nests: Sequence[Nest], codes: Sequence[_Compiled]) -> str:
    """Lists each nest in short, and then each distinct function."""
    numbers = {code: number for number, code in enumerate(dict.fromkeys(codes))}
    lines = []
    for nest, code in zip(nests, codes, strict=True):
        plan = code.tiling
        lanes = [f"{width} of i{k}" for k, width in enumerate(plan.block.widths) if width > 1]
        threads = "one thread" if code.grain >= code.tasks else f"threads share i{plan.parallel}"
        lines.append(f"@nest{numbers[code]}: lanes hold {' by '.join(lanes) or 1}; {threads}")
        lines += [*str(nest).splitlines(), ""]
    summary = "".join(f"; {line}".rstrip() + "\n" for line in lines)
    return summary + "\n".join(c.ir.replace("@nest(", f"@nest{n}(") for c, n in numbers.items())
