"""What a capture notes about communication while the call runs."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from thunder_compiler.capture.distributed import collectives
from thunder_compiler.capture.distributed.subclasses import Subclasses
from thunder_compiler.capture.recording.recorder import tensors_in
from thunder_compiler.capture.substitutes import distributed as api
from thunder_compiler.errors import Unsupported
from thunder_compiler.torch_private import autograd, distributed

if TYPE_CHECKING:
    from thunder_compiler.capture.session import Session


class Distributed:
    def __init__(self, session: Session) -> None:
        api.register()
        self.session = session
        self.subclasses = Subclasses(session)
        self.is_used = False  # whether the call has touched torch.distributed so far
        self.started = 0  # how many collectives have been recorded
        self.after_start: Callable[[], object] | None = None
        self._switches = distributed.dtensor_switches()
        self._is_hooks_guarded = False

    def use(self) -> None:
        """Guard the state of torch.distributed that its unobserved code reads."""
        if not self.is_used:
            self.is_used, guard = True, self.session.reads.guard
            for subject, get, found in (
                ("the default process group", distributed.world, distributed.world()),
                ("the modes of DTensor", distributed.dtensor_switches, self._switches),
            ):
                guard("{0}() == {1}", (get, found), subject, "{0}()", found)

    def refuse_checkpoint(self) -> None:
        """Eager communicates again when it recomputes, and so must every rank that it talks to."""
        training = self.session.training
        if not self._is_hooks_guarded:
            self._is_hooks_guarded = True
            subject, args = "whether saved tensor hooks are set", (autograd.saved_tensor_hooks,)
            self.session.reads.read("({0}() is not None)", args, subject, training.under_hooks)
        if training.under_hooks or training.region is not None:
            raise Unsupported(
                "a collective or a DTensor stands under a checkpoint or saved tensor hooks",
                "Checkpoint only the computation between the collectives.",
            )

    def concerns(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether `handle` is to run this operator, in place of the recorder."""
        if operator.namespace in distributed.NAMESPACES:
            return True
        if self.is_used and distributed.is_planning(self.session.root):
            return True
        return bool(distributed.WRAPPERS and _wrappers_in(args, kwargs))

    def handle(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        session, recorder = self.session, self.session.recorder
        if distributed.is_planning(session.root):
            return operator(*args, **kwargs)
        recorder.dispatched += 1
        recorder.reshaped += 1  # the torch call around it cannot be made again as it was written
        wrappers = _wrappers_in(args, kwargs)
        if not wrappers:
            return collectives.run(session, operator, args, kwargs)
        with session.guarded(recorder.dry):
            for tensor in wrappers:
                self.subclasses.note_operand(operator, tensor)
        return NotImplemented  # the subclass unwraps, and what it runs comes to the recorder

    def finish(self) -> None:
        if self.started:
            collectives.refuse_late_checks(self.session.recorder.ops)


def _wrappers_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    return [x for x in tensors_in((args, kwargs)) if type(x) in distributed.WRAPPERS]
