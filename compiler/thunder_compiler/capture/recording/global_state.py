"""Torch's thread state: guarded as a call finds it, and the same when the call ends."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import torch

from thunder_compiler.capture import inspection
from thunder_compiler.capture.kinds import is_atomic
from thunder_compiler.capture.substitution import substitute
from thunder_compiler.errors import Unsupported
from thunder_compiler.torch_private import ambient
from thunder_compiler.torch_private.distributed import WRAPPERS

if TYPE_CHECKING:
    from thunder_compiler.capture.session import Session

_DEVICE_TYPES = ("cpu", "cuda", "xpu", "mps")


def autocast_dtypes() -> tuple[tuple[str, torch.dtype], ...]:
    enabled = filter(torch.is_autocast_enabled, _DEVICE_TYPES)
    return tuple((device, torch.get_autocast_dtype(device)) for device in enabled)


def obstacle() -> tuple[str, str] | None:
    """Why no call on this thread can be compiled at the moment, if so, and the remedy."""
    if ambient.dispatch_modes() or (ambient.function_modes() and None in ambient.default_devices()):
        return "a torch dispatch mode or function mode is active", ""
    if ambient.in_functorch():
        return (
            "it is called under a torch.func transform",
            "Jit the transformed function: `jit(vmap(f))`.",
        )
    if ambient.is_tracing():
        return "torch.jit is tracing", ""
    if ambient.forward_ad._current_level >= 0:
        return "forward-mode differentiation is active", ""
    return None


def _state() -> dict[str, Any]:
    return {
        "grad mode": torch.is_grad_enabled(),
        "inference mode": torch.is_inference_mode_enabled(),
        "the default dtype": torch.get_default_dtype(),
        "autocast": autocast_dtypes(),
        "the default device": ambient.default_devices(),
        "the attention backends": ambient.attention_backends(),
    }


class Ambient:
    def __init__(self, session: Session) -> None:
        self.session = session
        self.start = _state()
        self.autocast_changed = self.attention_changed = self.cudnn_changed = False
        self._asked: set[Any] = set()
        self.grad_enabled: bool = self.start["grad mode"]
        self.inference: bool = self.start["inference mode"]
        self.autocast = bool(self.start["autocast"])
        self.default_device = bool(self.start["the default device"])

    def guard(self) -> None:
        guard, read = self.session.reads.guard, self.session.reads.read
        read("{0}()", (torch.is_grad_enabled,), "grad mode", self.grad_enabled)
        read("{0}()", (torch.is_inference_mode_enabled,), "inference mode", self.inference)
        read("{0}()", (torch.get_default_dtype,), "the default dtype", torch.get_default_dtype())
        for subject, any_set, details in (
            ("autocast", ambient.any_autocast, autocast_dtypes),
            ("the default device", ambient.function_modes, ambient.default_devices),
        ):
            found = self.start[subject]
            guard(
                "{1}() == {2}" if found else "not {0}()",
                (any_set, details, found),
                subject,
                "{1}()",
                found,
            )
        level = ambient.FORWARD_AD_LEVEL
        tests = (
            ambient.forward_ad,
            ambient.dispatch_modes,
            ambient.in_functorch,
            ambient.is_tracing,
        )
        active = f"({level} >= 0 or {{1}}() or {{2}}() or {{3}}())"
        guard(f"not {active}", tests, "whether a mode or transform is active", active, False)
        if self.autocast:
            torch.clear_autocast_cache()  # a cached cast would hide the weight that it came from

    def is_plain(self, names_device: bool = False) -> bool:
        """Whether a torch call made now does the same as when the computation makes it.

        `names_device` says that the call has been given the default device, if it takes that.
        """
        if ambient.any_autocast() or ambient.in_functorch():
            return False
        if ambient.function_modes() and (not names_device or None in ambient.default_devices()):
            return False
        if self.attention_changed and _state() != self.start:
            return False
        return torch.get_default_dtype() is self.start["the default dtype"]

    def guard_attention(self) -> None:
        if not self.attention_changed:
            self.ask(ambient.attention_backends)

    def ask(self, getter: Any, *args: Any) -> Any:
        """A setting that the call cannot change, or that it has not changed yet."""
        found = getter(*args)
        if (getter, args) in self._asked or (
            self.autocast_changed and "autocast" in getter.__name__
        ):
            return found
        self._asked.add((getter, args))
        if not is_atomic(found):
            self.session.give_up(f"the call reads torch's state through {getter.__name__}")
        call = f"{{0}}({', '.join(f'{{{i + 1}}}' for i in range(len(args)))})"
        return self.session.reads.read(call, (getter, *args), f"{getter.__name__}()", found, False)

    def finish(self) -> None:
        values = (value for op in self.session.recorder.ops for value in op.inputs + op.outputs)
        if torch.cuda.is_initialized():
            if any(value.is_tensor and value.tensor.device.type == "cuda" for value in values):
                self.ask(ambient.current_cuda_device)  # a replayed `device="cuda"` means that one
                if self.cudnn_changed:
                    raise Unsupported("the call changes a flag of cuDNN", "Set it outside.")
        for subject, found in _state().items():
            if found != self.start[subject]:
                raise Unsupported(
                    f"the call changes {subject} and does not change it back",
                    "Change it outside the function, or use a `with` block.",
                )


def _register(fn: Any, changes_autocast: bool) -> None:
    @substitute(fn)
    def run(session: Session, *args: Any, **kwargs: Any) -> Any:
        session.ambient.autocast_changed |= changes_autocast
        return fn(*args, **kwargs)


for _fn in (*ambient.GETTERS, *ambient.GRAD_SETTERS, *ambient.AUTOCAST_SETTERS):
    _register(_fn, _fn in ambient.AUTOCAST_SETTERS)


def _register_attention(fn: Any) -> None:
    @substitute(fn)
    def run(session: Session, *args: Any) -> Any:
        session.ambient.guard_attention()
        session.ambient.attention_changed |= bool(args)
        inspection.inspect(session, args)
        return fn(*args)


for _switch in ambient.ATTENTION_SWITCHES:
    _register_attention(_switch)


def _set_cudnn_flag(fn: Any, session: Session, *args: Any) -> None:
    if fn is ambient.SET_PRECISION and args[:1] != ("cuda",):
        raise Unsupported("the call changes the precision of float32", "Set it outside.")
    inspection.inspect(session, args)
    fn(*args)
    session.ambient.cudnn_changed = True
    session.writes.call(fn, *args)


for _setter in (*ambient.CUDNN_SETTERS, ambient.SET_PRECISION):
    substitute(_setter)(functools.partial(_set_cudnn_flag, _setter))


@substitute(ambient.dispatch_modes)
def _dispatch_modes(session: Session) -> int:
    return ambient.dispatch_modes() - 1  # less the capture's own


@substitute(*ambient.OVERRIDE_TESTS)
def _has_torch_function(session: Session, *args: Any) -> bool:
    """A default device is a mode too. It hands a call straight back, so that detour is skipped."""
    things = args[0] if len(args) == 1 and type(args[0]) in (tuple, list) else args
    session.containers.expand(things)
    if None in ambient.default_devices() or _overridden(things):
        raise Unsupported("a torch function is overridden by a mode or by an argument's class")
    return bool(ambient.function_modes()) and not ambient.defers_to_modes(session.caller(1).f_code)


def _overridden(things: Any) -> bool:
    plain = (torch.Tensor, torch.nn.Parameter, *WRAPPERS)
    return any(type(x) not in plain and hasattr(type(x), "__torch_function__") for x in things)
