"""Replaces the stretches of a lowered trace that a CUDA graph can replay by one call each."""

import functools
from collections import Counter
from collections.abc import Callable, Collection

import torch

from thunder_compiler.executors import attention_seeds
from thunder_compiler.executors.cuda_graphs import capturable, order
from thunder_compiler.executors.cuda_graphs.pools import Pools
from thunder_compiler.executors.cuda_graphs.replay import Replayed, Stretch
from thunder_compiler.executors.gpu.first_run import Run
from thunder_compiler.executors.stretches import is_alias, replace_stretches
from thunder_compiler.ir import Kernel, Op, Trace, Value, effects

Pass = Callable[[Trace], Trace]

_FEWEST_LAUNCHES = 3  # a replay also copies inputs and results


def group(trace: Trace, finish: Pass, pools: Pools, results: int | None = None) -> Trace:
    """`finish` runs the remaining passes on each stretch.

    The user gets the first so many outputs, `results`, and by default all. The others are saved
    for a backward.
    """
    trace = trace.with_ops(attention_seeds.fetched_where_read(trace.ops))
    grouped = _group(trace, finish, pools, trace.outputs[:results], ())
    count = sum(isinstance(getattr(op.target, "fn", None), Replayed) for op in grouped.ops)
    note = f"{count} stretches of operations on a GPU are replayed as CUDA graphs"
    return grouped.replace(notes=(note,))


def _group(
    trace: Trace,
    finish: Pass,
    pools: Pools,
    results: Collection[Value],
    changing: Collection[Value],
) -> Trace:
    memory, devices = _memories(trace), capturable.devices(trace.ops, changing)
    if not devices:
        return trace
    phase = order.phases(trace.ops, devices.get, memory)
    kept = set(map(memory, results))

    def build(part: Trace) -> Kernel | None:
        launches = [op for op in part.ops if not is_alias(op)]
        if len(launches) < _FEWEST_LAUNCHES:
            return None
        changed = {memory(value) for op in launches for value in effects.written(op)}
        sharing = Counter(map(memory, part.inputs))
        written = {k for k, value in enumerate(part.inputs) if memory(value) in changed}
        copied = [value for value in part.outputs if memory(value) in kept]
        finished = finish(part)
        stretch = Stretch(
            finished,
            devices[launches[0]],
            len(launches),
            frozenset(written),
            frozenset(k for k in written if sharing[memory(part.inputs[k])] > 1),
            frozenset(k for k, value in enumerate(part.outputs) if value in copied),
        )
        run = Replayed(stretch, pools, functools.partial(regroup, part, copied))
        return Kernel(part.name, run, lambda: str(finished), is_fusion=False)

    def regroup(part: Trace, copied: Collection[Value], numbers: Collection[Value]) -> Run:
        return finish(_group(part, finish, pools, copied, numbers)).to_function()

    def belongs(op: Op) -> tuple[int, torch.device] | None:
        return (phase[op], devices[op]) if phase[op] % 2 and op in devices else None

    ordered = trace.with_ops(sorted(trace.ops, key=phase.__getitem__))
    return replace_stretches(ordered, "cuda_graph", belongs, build)


def _memories(trace: Trace) -> Callable[[Value], Value]:
    """Which values share memory, through renamings and the views inside kernels too."""
    root = effects.Storages(trace.ops).root
    renamed = {
        op.result: op.args[0]
        for op in trace.ops
        if is_alias(op) and not op.parts and type(op.result) is Value
    }

    def memory(value: Value) -> Value:
        while (value := root(value)) in renamed:
            value = renamed[value]
        return value

    return memory
