"""Traces of primitives, built by hand."""

from thunder_compiler.fusion import regions
from thunder_compiler.ir import Kernel, Op, Trace, Value, prims


class Emitter:
    """`emit.add(x, y)` appends `prims.add(x, y)`."""

    def __init__(self, executor):
        self.ops, self._executor = [], executor

    def __getattr__(self, name):
        def emit(*args):
            type = getattr(prims, name).infer(*args)
            result = Value(name, type) if type else None
            self.ops.append(Op(getattr(prims, name), args, {}, result, executor=self._executor))
            return result

        return emit


def triton_regions(build, *inputs):
    """The regions of the trace that `build(emit, *inputs)` makes."""
    emit, found = Emitter("triton"), []
    result = build(emit, *inputs)
    trace = Trace("case", inputs, tuple(emit.ops), result if type(result) is tuple else (result,))
    regions.fuse(trace, "triton", lambda x: found.append(x) or Kernel("k", print), on_gpu=True)
    return found
