"""Seeding, new generators and Python's own draws. They are operations, in order with torch's."""

from __future__ import annotations

import random
from typing import TYPE_CHECKING, Any

import torch

from thunder_compiler.capture import inspection
from thunder_compiler.capture.substitutes import substitute
from thunder_compiler.errors import Unsupported
from thunder_compiler.ir import TorchCall, Value

if TYPE_CHECKING:
    from thunder_compiler.capture.session import Session

_SEED_ALL = TorchCall("manual_seed", "torch.manual_seed", torch.random.manual_seed)
_SEED = TorchCall("manual_seed", ".manual_seed", torch.Generator.manual_seed)
_MAKE = TorchCall("Generator", "torch.Generator", torch.Generator)


def _operand(session: Session, seed: Any) -> Any:
    if type(seed) is not int:
        raise Unsupported(f"a seed is a {type(seed).__name__}", "Pass an int.")
    return session.scalars.operand(seed)


@substitute(torch.random.manual_seed)
def _seed_all(session: Session, seed: Any) -> torch.Generator:
    operand = _operand(session, seed)
    with session.unobserved():
        generator = torch.random.manual_seed(seed)
    session.recorder.emit(_SEED_ALL, (operand,))
    session.recorder.random_devices.add(generator.device)
    return session.get_attribute(torch, "default_generator")


@substitute(torch.Generator.manual_seed)
def _seed(session: Session, generator: torch.Generator, seed: Any) -> torch.Generator:
    operands = (session.recorder.convert(generator), _operand(session, seed))
    generator.manual_seed(seed)
    session.recorder.emit(_SEED, operands)
    return generator


@substitute(torch.Generator)
def _make(session: Session, device: Any = "cpu") -> torch.Generator:
    inspection.inspect(session, device)
    generator, recorder = torch.Generator(device), session.recorder
    value = recorder.emit(_MAKE, (device,), recorder.new_value(torch.Generator, "generator"))
    recorder.own_generators.append((generator, value))
    return generator


def _register_draw(method: Any) -> None:
    target = TorchCall(method.__name__, f".{method.__name__}", method)

    @substitute(method)
    def draw(session: Session, source: Any, *args: Any) -> Any:
        """The `random` module builds all its functions on these two."""
        ref, recorder = session.reads.ref(source), session.recorder
        if type(source) is not random.Random or not isinstance(ref, Value):
            raise Unsupported("the call draws from a `Random` of its own", "Make it outside.")
        inspection.inspect(session, args)
        number, value = method(source, *args), recorder.pass_generator(ref)
        result = recorder.emit(target, (value, *args), recorder.new_value(type(number)))
        return session.scalars.track(result, number, early=False)


_register_draw(random.Random.random)
_register_draw(random.Random.getrandbits)
