"""Divides one product or convolution into tasks for the generated routines."""

import math
import struct

from thunder_compiler.executors.llvm.library.linalg import attention, gemm, winograd
from thunder_compiler.executors.llvm.library.linalg.microkernel import Geometry
from thunder_compiler.ir import Shape, TensorType

# This keeps a task's block of the result in cache between stretches of the inner axis.
_TASK_WIDTH = 1024
_BLOCK_BYTES = 1 << 18  # of the filters that one task transforms for itself


def _up(count: int, divisor: int) -> int:
    return -(-count // divisor)


def gemm_plan(
    a: TensorType, b: TensorType, start: Shape | None, geometry: Geometry, threads: int
) -> gemm.Plan:
    """`start` has the strides of what is added, along the batch and the rows."""
    (m, k), n, batch = a.shape[-2:], b.shape[-1], math.prod(a.shape[:-2])
    tiles, panels = _up(m, geometry.rows), _up(n, geometry.width)
    least_down, least_across = _up(m, gemm.HEIGHT), _up(n, _TASK_WIDTH)

    def cost(split: tuple[int, int]) -> float:
        """Estimates the busiest thread's time. Packing a line costs as much as a few products."""
        height, width = _up(tiles, split[0]) * geometry.rows, _up(panels, split[1]) * geometry.width
        rounds = _up(batch * _up(m, height) * _up(n, width), threads)
        return rounds * (height * width + 16 * height + 12 * width)

    extra = range(min(threads, 16))
    splits = [(least_down + i, least_across + j) for i in extra for j in range(threads)]
    down, across = min(splits, key=cost)
    height, width = _up(tiles, down) * geometry.rows, _up(panels, across) * geometry.width
    down, across = _up(m, height), _up(n, width)
    a_batch, b_batch = (t.strides[0] if t.ndim == 3 else 0 for t in (a, b))
    strides: Shape = (a_batch, *a.strides[-2:], b_batch, b.strides[-1], b.strides[-2])
    strides += (start is not None, *(start or (0, 0)))
    tasks: Shape = (height, width, down, across, batch * down * across)
    return gemm.Plan(m, n, k, *strides, *tasks)


def winograd_plan(
    x: Shape, out: Shape, padding: Shape, geometry: Geometry, threads: int
) -> winograd.Plan:
    channels, filters = x[1], out[1]
    down, across = _up(out[2], 2), _up(out[3], winograd.LANES)
    strips = x[0] * down * across
    panels = _up(4 * strips, geometry.width)
    shares_filters = filters <= panels * geometry.width
    tiles = 11 if shares_filters else max(_BLOCK_BYTES // (64 * channels * geometry.rows), 2)
    tiles = _up(_up(filters, geometry.rows), _up(filters, tiles * geometry.rows))
    block = tiles * geometry.rows
    blocks = _up(filters, block)
    block_size = 16 * (_up(block * channels, 16) * 16 + winograd.SKEW)
    panel_size = 16 * (channels * geometry.width + winograd.SKEW)
    shared = blocks * block_size if shares_filters else panels * panel_size
    sums = block * (16 * geometry.width + winograd.SKEW)
    private = sums + (panel_size if shares_filters else block_size)
    counts: Shape = (down, across, strips, panels, block, blocks)
    sizes: Shape = (block_size, panel_size, shares_filters, shared, private, threads)
    return winograd.Plan(*x[1:], *out[1:], *padding, *counts, *sizes)


def attention_plan(
    q: Shape, k: Shape, options: attention.Options, backward: bool, geometry: Geometry, threads: int
) -> attention.Plan:
    (batch, heads, queries, depth), (_, key_heads, keys, _) = q, k
    group, panels = heads // key_heads, _up(queries, geometry.width)
    share = group * panels if backward else 1  # the gradient of a key has one owner
    shares = batch * heads * panels // share
    key_pitch = _up(keys, 12) * 12
    depth_pitch = _up(_up(depth, geometry.rows) * geometry.rows, geometry.width) * geometry.width
    strip = (max(key_pitch, depth_pitch) + geometry.rows) * geometry.width
    private = attention.STRIPS * strip + attention.MATRICES[backward] * key_pitch * depth_pitch
    (scale,) = struct.unpack("I", struct.pack("f", options.scale))
    sizes = (key_heads, group, queries, keys, depth, *options[1:], panels, shares, share)
    return attention.Plan(
        scale, *sizes, min(threads, shares), key_pitch, depth_pitch, strip, private
    )
