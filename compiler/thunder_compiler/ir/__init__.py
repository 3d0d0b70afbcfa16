"""Traces, the operations in them, and the values that those exchange."""

from thunder_compiler.ir.ops import Op, Origin, Source, map_values, values_in
from thunder_compiler.ir.targets import Expression, Guard, Kernel, Kind, Primitive, TorchCall
from thunder_compiler.ir.trace import Trace
from thunder_compiler.ir.values import Place, Shape, TensorType, Value

__all__ = [
    "Expression",
    "Guard",
    "Kernel",
    "Kind",
    "Op",
    "Origin",
    "Place",
    "Primitive",
    "Shape",
    "Source",
    "TensorType",
    "TorchCall",
    "Trace",
    "Value",
    "map_values",
    "values_in",
]
