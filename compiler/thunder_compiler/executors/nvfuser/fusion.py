"""Hands a definition to nvFuser, and calls it."""

import functools
import textwrap
import threading
from typing import Any

import torch

from thunder_compiler.executors.gpu.first_run import Run
from thunder_compiler.executors.nvfuser.definition import DATA_TYPES, Definition, Window
from thunder_compiler.executors.results import conform
from thunder_compiler.ir import Trace, Value, prims

DISABLED = ["fma"]  # eager rounds each product
_lock = threading.Lock()  # a definition keeps the state of the call that runs it


class Fusion:
    def __init__(self, region: Trace, definition: Definition) -> None:
        self.region = region
        self.definition = definition
        values = [*region.inputs, *(value for op in region.ops for value in op.outputs)]
        self.device = next(value.tensor.device for value in values if value.is_tensor)

    def code(self) -> str:
        names = ", ".join(f"in{k}" for k in range(len(self.region.inputs)))
        count = len(self.region.outputs)
        call = f'fd.execute([{names}], device="{self.device}", _disable_options={DISABLED})'
        lines = [f"def run({names}):", f"results = {call}"]
        for k, window in enumerate(self.definition.copies, count):
            base = f"in{window.input}"
            layout = f"{list(window.type.shape)}, {list(window.type.strides)}"
            start = f"{base}.storage_offset() + {window.offset}"
            lines.append(f"{base}.as_strided({layout}, {start}).copy_(results[{k}])")
        lines.append(f"return results[:{count}]")
        return (
            "import torch\nfrom nvfuser_direct import DataType, FusionDefinition\n\n"
            f"with FusionDefinition() as fd:\n{textwrap.indent(self.definition.body, '    ')}\n\n"
            + "\n    ".join(lines)
            + "\n"
        )

    def build(self) -> Run:
        return self.bound(defined(self.definition, self.device))

    def bound(self, fd: Any) -> Run:
        """Returns a function that runs `fd`, and gives its results the trace's strides."""
        copies, count, index = self.definition.copies, len(self.region.outputs), self.device.index
        expected = [*self.region.outputs, *(Value("new", window.dense) for window in copies)]

        def run(*args: Any) -> tuple[torch.Tensor, ...]:
            with _lock:
                found = fd.execute(list(args), device=index, _disable_options=DISABLED)
            results = conform(found, expected, args if expected else (), "nvFuser")
            for window, new in zip(copies, results[count:], strict=True):
                prims.write(_view(args[window.input], window), new)
            return results[:count]

        return run


@functools.lru_cache(maxsize=1024)
def defined(definition: Definition, device: torch.device) -> Any:
    """Returns a FusionDefinition. It keeps its compiled kernels, so equal regions share one."""
    from nvfuser_direct import DataType, FusionDefinition

    failure = None
    with FusionDefinition() as fd:
        namespace = {"fd": fd, "DataType": DataType}
        try:
            exec(definition.body, namespace)
            for name, type in definition.types:
                found = (namespace[name].dtype(), namespace[name].ndim)
                if found != (getattr(DataType, DATA_TYPES[type.dtype]), type.ndim):
                    raise TypeError(f"nvFuser gives {name} the dtype and rank {found}, not {type}")
        except Exception as error:  # the block would print it
            failure = error
    if failure:
        raise failure
    return fd


def _view(base: torch.Tensor, window: Window) -> torch.Tensor:
    return prims.strided(base, window.type.shape, window.type.strides, window.offset)
