"""Records a collective as a start, a wait and, if it works in place, a copy for each result."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from thunder_compiler.capture.recording.recorder import root_of
from thunder_compiler.errors import Unsupported
from thunder_compiler.executors.torch.collectives import JOURNAL_BYTES, WAIT, Start, Work, leaves
from thunder_compiler.ir import Op, Origin, Value, prims
from thunder_compiler.torch_private import distributed

if TYPE_CHECKING:
    from thunder_compiler.capture.session import Session


def run(session: Session, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run and record one of torch.distributed's operators, on plain tensors."""
    recorder = session.recorder
    if operator.name() in (distributed.WAIT, distributed.WRAP):
        with session.guarded(recorder.dry):
            _expect_arrival(session, args[0])
        return operator(*args, **kwargs)
    prepared = None
    with session.guarded(recorder.dry):
        prepared = _prepare(session, operator, args, kwargs)
    if recorder.dry:  # the backward that is being recorded has not begun, on any rank
        out = _made_up(operator, args, kwargs)
    else:
        try:
            out = operator(*args, **kwargs)
        except Exception as error:
            session.give_up(f"{operator.name()} raised {type(error).__name__}", lasting=False)
            raise
    if prepared:
        with session.guarded(recorder.dry):
            _record(session, *prepared, out)
    return out


def _expect_arrival(session: Session, tensor: torch.Tensor) -> None:
    """The trace has waited already for its own collectives, and the prologue for a wrapper's."""
    recorder = session.recorder
    root = root_of(recorder.value_of(tensor))
    if root in recorder.input_tensors and root not in session.distributed.subclasses.inputs:
        raise Unsupported(
            f"the call waits for {root.name}, whose collective was started outside",
            "Wait for it before the call.",
        )


def _prepare(
    session: Session, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Start, list[Value]]:
    if operator.name() not in distributed.COLLECTIVES:
        raise Unsupported(
            f"{operator.name()} is not among the collectives that a trace can hold",
            "Call it outside the function.",
        )
    session.distributed.use()
    session.distributed.refuse_checkpoint()
    session.count_operation()
    start, recorder = Start(operator, args, kwargs), session.recorder
    operands = []
    for tensor in leaves(args):
        if start.kind.name == "barrier":  # its tensor only names a device
            layout = {"dtype": tensor.dtype, "device": tensor.device}
            empty = torch.ops.aten.empty.memory_format
            recorder.emit(empty, (list(tensor.shape),), recorder.define(tensor), **layout)
        operands.append(recorder.value_of(tensor))
    if start.kind.in_place and not all(value.tensor.is_dense for value in operands):
        raise Unsupported(
            f"{start.kind.name} is given a tensor that has gaps in memory", "Make it contiguous."
        )
    return start, operands


def _made_up(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor:
    """Zeros with the layout of a functional collective's result."""
    if distributed.COLLECTIVES[operator.name()].in_place:
        raise Unsupported("a derivative formula communicates in place")
    like = operator(args[0].to("meta"), *args[1:], **kwargs)
    return args[0].new_empty_strided(like.shape, like.stride()).zero_()


def _record(session: Session, start: Start, operands: list[Value], out: Any) -> None:
    recorder, name = session.recorder, start.kind.name
    around = recorder.origin or recorder.new_origin(name)
    # A backward is told apart by its origins. Elsewhere the claims name the collective.
    origin = around if recorder.dry else Origin(name, around.stack, around.grad_enabled)
    work = recorder.new_value(Work, f"{name}_work")
    written = operands[: start.outputs]
    if start.kind.in_place:
        results = tuple(recorder.new_value(value.type) for value in written)
    else:
        results = (recorder.define(out),)
    recorder.ops.append(Op(start.target(), tuple(operands), {}, work, origin))
    recorder.ops.append(Op(WAIT, (work,), {}, results, origin))
    for value, result in zip(written, results, strict=False):
        recorder.emit(torch.ops.aten.copy_.default, (value, result))
        recorder.written.add(root_of(value))
    session.distributed.started += 1
    if session.distributed.after_start:
        session.distributed.after_start()


def refuse_late_checks(ops: Sequence[Op]) -> None:
    """A check may only follow collectives whose results a second run can be given."""
    received = 0
    for op in ops:
        if op.target is WAIT:
            received += sum(value.tensor.nbytes for value in op.outputs)
        elif op.target is prims.check and received > JOURNAL_BYTES:
            source = f" ({op.origin.source})" if op.origin and op.origin.source else ""
            raise Unsupported(
                f"the data decides a branch or a shape{source} after collectives that have "
                f"brought more than {JOURNAL_BYTES >> 20} MiB",
                "Move the branch out of the function, or use `torch.where`.",
            )
