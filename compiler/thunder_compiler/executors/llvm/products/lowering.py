"""Turns each product into a kernel, with primitives around it that fuse with its neighbours.

Those widen 16-bit operands, gather operands that have no contiguous axis, and add a bias.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from thunder_compiler.executors.llvm.machine import Machine
from thunder_compiler.executors.llvm.products import kernels
from thunder_compiler.executors.llvm.products.rules import is_product
from thunder_compiler.ir import Kernel, Op, Primitive, Shape, TensorType, Trace, Value, prims
from thunder_compiler.ir.values import dense_strides


def lower(trace: Trace, executor: str, names: Iterator[str], target: Machine) -> Trace:
    ops: list[Op] = []
    for op in trace.ops:
        if op.executor == executor and is_product(op):
            ops += _Lowering(op, next(names), target).ops
        else:
            ops.append(op)
    return trace.with_ops(ops)


class _Lowering:
    def __init__(self, op: Op, name: str, target: Machine) -> None:
        self.op, self.name, self.target = op, name, target
        self.ops: list[Op] = []
        self.wide = replace(op.result.tensor, dtype=torch.float32)
        value = self._convolution() if op.name == "convolution" else self._product()
        if value.tensor.dtype is not op.result.tensor.dtype:
            self._emit(prims.cast, value, op.result.tensor.dtype)
        last = self.ops[-1]
        is_kernel = isinstance(last.target, Kernel)
        self.ops[-1] = last.replace(result=(op.result,) if is_kernel else op.result)

    def _emit(self, primitive: Primitive, *args: Any) -> Value:
        result = Value(self.op.result.name, primitive.infer(*args))
        self.ops.append(self.op.replace(target=primitive, args=args, kwargs={}, result=result))
        return result

    def _call(self, kernel: Kernel, *args: Value) -> Value:
        result = Value(self.op.result.name, self.wide)
        self.ops.append(
            self.op.replace(target=kernel, args=args, kwargs={}, result=(result,), parts=(self.op,))
        )
        return result

    def _widened(self, x: Value) -> Value:
        return x if x.tensor.dtype is torch.float32 else self._emit(prims.cast, x, torch.float32)

    def _contiguous(self, x: Value) -> Value:
        x = self._widened(x)
        return (
            x
            if x.tensor.is_contiguous
            else self._emit(prims.copy, x, dense_strides(x.tensor.shape))
        )

    def _matrix(self, x: Value) -> Value:
        x = self._widened(x)
        return (
            x
            if 1 in x.tensor.strides[-2:]
            else self._emit(prims.copy, x, dense_strides(x.tensor.shape))
        )

    def _spread(self, x: Value, shape: Shape) -> Value:
        """`x`, seen with these sizes, and then repeated to the result's shape."""
        x = self._emit(prims.reshape, self._widened(x), shape)
        return self._emit(prims.broadcast, x, self.wide.shape)

    def _product(self) -> Value:
        *rest, a, b = self.op.args
        a, b = self._matrix(a), self._matrix(b)
        if not rest:
            return self._multiply(a.tensor, b.tensor, None, a, b)
        shape = rest[0].tensor.shape
        addend = self._spread(rest[0], (1,) * (self.wide.ndim - len(shape)) + shape)
        *outer, step = (0, *addend.tensor.strides)[-3:]
        if step != 1:
            return self._emit(prims.add, self._multiply(a.tensor, b.tensor, None, a, b), addend)
        return self._multiply(a.tensor, b.tensor, tuple(outer), a, b, addend)

    def _multiply(self, a: TensorType, b: TensorType, start: Shape | None, *args: Value) -> Value:
        return self._call(kernels.product(self.name, a, b, start, self.wide, self.target), *args)

    def _convolution(self) -> Value:
        x, weight, bias, stride, padding = self.op.args[:5]
        weight = self._contiguous(weight)
        filters, channels, window, _ = weight.tensor.shape
        if window == 3:
            x = self._contiguous(x)
            padding = (padding[0], padding[-1])
            kernel = kernels.convolution(self.name, x.tensor, self.wide, padding, self.target)
            value = self._call(kernel, x, weight)
        else:
            for axis, step in ((2, stride[0]), (3, stride[-1])):
                x = self._emit(prims.slice, x, axis, 0, x.tensor.shape[axis], step)
            x = self._contiguous(x)
            images, _, height, width = x.tensor.shape
            a = replace(self.wide, shape=(images, filters, channels), strides=(0, channels, 1))
            b = TensorType.dense((images, channels, height * width), a.dtype, a.device)
            value = self._multiply(a, b, None, weight, x)
        return (
            self._emit(prims.add, value, self._spread(bias, (1, filters, 1, 1))) if bias else value
        )
