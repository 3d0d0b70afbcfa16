"""Spreads a reduction over the whole GPU when its rows are too few to do so."""

import torch

from thunder_compiler.executors.triton.tiling import chunk_for
from thunder_compiler.fusion.nests import REDUCTIONS, Access, Nest, Node
from thunder_compiler.fusion.regions import Region
from thunder_compiler.fusion.splitting import has_second_sweep, split_reduction
from thunder_compiler.ir import TensorType, Value
from thunder_compiler.ir.values import dense_strides

_WORTH_LAUNCHES = 1 << 18  # elements; below this, more launches cost more than idle processors


def device_of(region: Region) -> torch.device:
    return next(v.tensor.device for op in region.ops for v in op.outputs + op.inputs if v.is_tensor)


def plan(region: Region, processors: int) -> tuple[list[Nest], list[Value]]:
    """The nests to launch in turn, and all their temporaries."""
    nests, temporaries = [], list(region.temporaries)
    for nest in region.nests:
        stages, more = spread(nest, processors, device_of(region))
        nests += stages
        temporaries += more
    return nests, temporaries


def spread(nest: Nest, processors: int, device: torch.device) -> tuple[list[Nest], list[Value]]:
    """Nests that do the same in turn, and the temporaries between them."""
    chunk = chunk_for(nest, processors)
    if chunk is None or nest.rows * nest.row_length < _WORTH_LAUNCHES:
        return [nest], []
    sweeps, temporaries = _one_sweep_each(nest, device) if has_second_sweep(nest) else ([nest], [])
    nests = []
    for sweep in sweeps:
        parts, partials = split_reduction(sweep, chunk) if sweep.inner else ([sweep], [])
        nests += [part for part in parts if part.nodes]
        temporaries += partials
    return nests, temporaries


def _one_sweep_each(nest: Nest, device: torch.device) -> tuple[list[Nest], list[Value]]:
    """A nest for each stage of reductions, with the results in memory, and then the stores."""
    shape, phases, varying = nest.sizes[: nest.outer], nest.phases(), nest.varying()
    per_row = dense_strides(shape) + (0,) * nest.inner
    totals = {
        k: Access(Value("total", TensorType.dense(shape, node.dtype, device)), 0, per_row)
        for k, node in enumerate(nest.nodes)
        if node.op in REDUCTIONS
    }

    def after(phase: int) -> tuple[Node, ...]:
        return tuple(
            Node("load", node.dtype, (), totals[k]) if k in totals and phases[k] <= phase else node
            for k, node in enumerate(nest.nodes)
        )

    sweeps = []
    for phase in range(max(phases)):
        due = [k for k in totals if phases[k] == phase + 1]
        nodes = (*after(phase), *(Node("store", nest.nodes[k].dtype, (k,), totals[k]) for k in due))
        sweeps.append(Nest(nest.sizes, nest.inner, nodes).keeping(range(len(phases), len(nodes))))
    stores = [k for k, node in enumerate(nest.nodes) if node.op == "store"]
    along = [k for k in stores if varying[k] >> nest.outer]
    for sizes, kept in (
        (nest.sizes, along),
        (shape + (1,) * nest.inner, [k for k in stores if k not in along]),
    ):
        if kept:
            sweeps.append(Nest(sizes, 0, after(max(phases))).keeping(kept).simplified())
    return sweeps, [access.buffer for access in totals.values()]
