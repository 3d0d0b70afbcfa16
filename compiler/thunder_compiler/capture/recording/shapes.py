"""Tensors whose shape the data decides, and has changed before, as in `x[x > 0]`.

A check on such a shape would fail in most calls. So it is put off, and the type of the *unguarded*
value is only that of the recorded call. Calls that take one stay whole and run on torch. The check
comes when anything else needs the shape, and for `x[x > 0].mean()` or a result it never does.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator

from thunder_compiler.capture.recording.history import Change, History
from thunder_compiler.ir import Op, Value, prims
from thunder_compiler.torch_private import traits


def _has_varying_form(part: Op) -> bool:
    """Tells whether sizes decide how many axes or results a call has, which no check covers."""
    if part.name == "squeeze":
        return len(part.args) == 1
    return part.name == "squeeze_copy" or type(part.result) is list


class DataDependentShapes:
    def __init__(self, history: History, check_layouts: Callable[[list[Value]], None]) -> None:
        self.history = history
        self._check_layouts = check_layouts
        self.sizes: dict[Value, set[int]] = {}  # for each unguarded value, those that seem to vary
        self._suspended = False

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """The block is a torch call, which decides afterwards whether it needs the shapes."""
        before, self._suspended = self._suspended, True
        try:
            yield
        finally:
            self._suspended = before

    def need(self, value: Value | None) -> None:
        if value in self.sizes and value and not self._suspended:
            self.guard([value])

    def guard(self, values: Iterable[Value]) -> None:
        unguarded = [value for value in values if self.sizes.pop(value, None) is not None]
        self._check_layouts(unguarded)

    def takes(self, call: Op, parts: list[Op]) -> bool:
        """Tells whether a call that could run whole, and gives new tensors, is to stay whole."""
        if call.name in traits.MAY_ALIAS:
            return False
        if any(part.is_aten and part.target.namespace != "aten" for part in parts):
            return False
        if any(map(_has_varying_form, parts)):
            return False
        if any(value in self.sizes for value in call.inputs):
            return True
        shapes = tuple(part.args[1] for part in parts if part.target is prims.check)
        if not shapes or call.origin is None:
            return False
        place = f"{call.name} in {[(line.file, line.line) for line in call.origin.stack]}"
        return self.history.change_of(place, shapes) is Change.SEEN

    def add(self, call: Op) -> None:
        """The results stay unguarded, but for those that seem to have lost the sizes that vary."""
        tensors = [value for value in call.inputs if value.is_tensor]
        varying = set[int]().union(*(self.sizes.get(value, ()) for value in tensors))
        fixed = {size for value in tensors for size in value.tensor.shape} - varying
        for value in call.outputs:
            shape = set(value.tensor.shape)
            sizes = (shape - fixed) or (shape & varying if varying else shape)
            if sizes:
                self.sizes[value] = sizes
            else:
                self._check_layouts([value])
