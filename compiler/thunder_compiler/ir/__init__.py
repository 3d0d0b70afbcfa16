"""Traces, the operations in them, and the values that those exchange."""

from thunder_compiler.ir.ops import Op, Origin, Source, map_values, values_in
from thunder_compiler.ir.targets import (
    Constant,
    Expression,
    Guard,
    Kernel,
    Kind,
    Primitive,
    Scope,
    TorchCall,
)
from thunder_compiler.ir.trace import Program, Trace
from thunder_compiler.ir.values import Place, Shape, TensorType, Value

__all__ = [
    "Constant",
    "Expression",
    "Guard",
    "Kernel",
    "Kind",
    "Op",
    "Origin",
    "Place",
    "Primitive",
    "Program",
    "Scope",
    "Shape",
    "Source",
    "TensorType",
    "TorchCall",
    "Trace",
    "Value",
    "map_values",
    "values_in",
]
