"""The choice between saving and recomputing, for a backward that runs inside the call."""

from collections.abc import Collection, Mapping, Sequence

from thunder_compiler.autodiff.partition import saving
from thunder_compiler.autodiff.partition.masks import narrow_masks
from thunder_compiler.autodiff.partition.saving import Atoms
from thunder_compiler.autodiff.partition.split import Renaming, schedule
from thunder_compiler.executors.base import Executor
from thunder_compiler.ir import Op, Origin, Trace, prims
from thunder_compiler.passes.dead_code import remove_dead_code


def recompute(
    trace: Trace,
    late: Collection[Origin],
    regions: Mapping[Origin, int],
    executors: Sequence[Executor],
) -> Trace:
    """Repeats among the `late` operations whatever is cheaper to repeat than to keep."""
    atoms = Atoms(narrow_masks(trace.ops, executors, regions), executors)
    backward = dict.fromkeys(op for op in atoms.ops if op.origin in late)
    wanted = [v for op in backward for v in op.inputs if atoms.maker.get(v) not in backward]
    stored = [op.args[1] for op in atoms.ops if op.target is prims.write]
    free = set(map(atoms.root, (*trace.inputs, *trace.outputs, *stored)))
    saved = saving.choose(atoms, backward, wanted, free, regions)
    kept = set(saved)
    chosen = atoms.ancestors(wanted, kept.__contains__).union(backward)

    owner = {atom: op for op in atoms.top for atom in atoms.of[op]}
    instead: dict[Op, list[Op]] = {}
    rename, repeated = Renaming({}), list[Op]()
    for unit in schedule(atoms, chosen, kept, late):
        if unit.origin in late:
            ops = instead.setdefault(owner[atoms.of[unit][0]], [])
            ops += [*repeated, unit.substitute(rename.new)]
            repeated = []
        else:
            repeated.append(rename(unit))
    ops = [new for op in atoms.top for new in instead.get(op, [op])]
    notes = saving.describe(saved, trace.inputs)
    return remove_dead_code(trace.with_ops(ops)).replace(notes=notes)
