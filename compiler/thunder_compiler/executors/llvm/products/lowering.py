"""Turns each product into a kernel, with primitives around it that fuse with its neighbours.

Those widen 16-bit operands, gather operands that have no contiguous axis, and add a bias.
"""

import itertools
import math
from dataclasses import replace
from functools import partial
from operator import mul
from typing import Any

import torch

from thunder_compiler.executors.llvm.machine import Machine
from thunder_compiler.executors.llvm.products import kernels
from thunder_compiler.executors.llvm.products.rules import Convolution, is_product
from thunder_compiler.ir import Kernel, Op, Primitive, Shape, TensorType, Trace, Value, prims
from thunder_compiler.ir.values import dense_strides

_WIDE = 128  # columns, among which one panel that is not full matters little


def lower(trace: Trace, executor: str, target: Machine) -> Trace:
    ops: list[Op] = []
    numbers = itertools.count()
    for op in trace.ops:
        if op.executor == executor and is_product(op):
            ops += _Lowering(op, f"{executor}_product_{next(numbers)}", target).ops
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

    def _call(self, kernel: Kernel, *args: Value, type: TensorType | None = None) -> Value:
        result = Value(self.op.result.name, type or self.wide)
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
        make = partial(kernels.product, self.name, a.tensor, b.tensor, self.wide, self.target)
        if not rest:
            return self._call(make(), a, b)
        shape = rest[0].tensor.shape
        addend = self._spread(rest[0], (1,) * (self.wide.ndim - len(shape)) + shape)
        *outer, step = (0, *addend.tensor.strides)[-3:]
        if step != 1:
            return self._emit(prims.add, self._call(make(), a, b), addend)
        return self._call(make(tuple(outer)), a, b, addend)

    def _convolution(self) -> Value:
        conv = Convolution.of(self.op)
        x, weight, bias = self.op.args[:3]
        weight = self._contiguous(weight)
        if conv.suits_winograd:
            x = self._contiguous(x)
            kernel = kernels.convolution(self.name, x.tensor, self.wide, conv.padding, self.target)
            value = self._call(kernel, x, weight)
        else:
            value = self._windows(self._padded(x, conv.padding), weight, conv)
        if bias is None:
            return value
        shape = (1, conv.filters, *[1] * len(conv.size))
        return self._emit(prims.add, value, self._spread(bias, shape))

    def _padded(self, x: Value, padding: Shape) -> Value:
        x = self._widened(x)
        for axis, width in enumerate(padding, 2):
            if width:
                shape = (*x.tensor.shape[:axis], width, *x.tensor.shape[axis + 1 :])
                zeros = self._emit(prims.full, shape, 0.0, torch.float32, x.tensor.device)
                x = self._emit(prims.cat, [zeros, x, zeros], axis)
        return x

    def _windows(self, x: Value, weight: Value, conv: Convolution) -> Value:
        """The weight times a matrix that has one window of the input in each column."""
        images, area, depth = conv.images, math.prod(conv.size), math.prod(weight.tensor.shape[1:])
        apart, channel, *steps = x.tensor.strides
        make = partial(kernels.product, self.name, target=self.target)

        def matrices(batch: int, columns: int, *strides: int) -> tuple[TensorType, TensorType]:
            a = replace(self.wide, shape=(batch, conv.filters, depth), strides=(0, depth, 1))
            return a, replace(a, shape=(batch, depth, columns), strides=strides)

        if depth == conv.channels and x.tensor.is_contiguous and set(conv.stride) == {1}:
            if area >= _WIDE or images == 1:
                return self._call(
                    make(*matrices(images, area, apart, area, 1), self.wide), weight, x
                )
        rows = _offsets((conv.channels, *conv.window), (channel, *map(mul, steps, conv.dilation)))
        columns = _offsets(conv.size, tuple(map(mul, steps, conv.stride)))
        if area >= _WIDE or images == 1:
            kernel = make(*matrices(images, area, apart, 0, 0), self.wide, tables=rows + columns)
            return self._call(kernel, weight, x)
        # Small images go side by side, to fill the panels.
        columns = [image * apart + offset for image in range(images) for offset in columns]
        mixed = replace(
            self.wide, strides=dense_strides(self.wide.shape, (1, 0, *range(2, self.wide.ndim)))
        )
        kernel = make(*matrices(1, images * area, 0, 0, 0), mixed, tables=rows + columns)
        return self._emit(prims.copy, self._call(kernel, weight, x, type=mixed), self.wide.strides)


def _offsets(shape: Shape, strides: Shape) -> list[int]:
    offsets = [0]
    for size, stride in zip(shape, strides, strict=True):
        offsets = [offset + i * stride for offset in offsets for i in range(size)]
    return offsets
