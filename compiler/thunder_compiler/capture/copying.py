"""What `copy.copy` and `copy.deepcopy` ask of a plain object."""

from __future__ import annotations

import collections
import copyreg
from typing import TYPE_CHECKING, Any

from thunder_compiler.capture import attributes, protocols
from thunder_compiler.capture.kinds import MISSING, builtin_base, class_dict, mro
from thunder_compiler.capture.substitutes import substitute
from thunder_compiler.errors import Unsupported

if TYPE_CHECKING:
    from thunder_compiler.capture.session import Session


@substitute(object.__getstate__)
def _state(session: Session, thing: Any) -> dict[str, Any] | None:
    if any(class_dict(base).get("__slots__") for base in mro(type(thing))):
        raise Unsupported(f"the call copies a {type(thing).__name__}, which has slots")
    own = attributes.instance_dict(session, thing)
    session.containers.expand(own)
    return dict(own) if own else None


@substitute(object.__reduce_ex__)
def _reduce(session: Session, thing: Any, protocol: int) -> Any:
    kind, base = type(thing), builtin_base(type(thing))
    if session.lookup(kind, "__reduce__") is not object.__reduce__:
        return session.call_method(thing, "__reduce__")
    has_arguments = session.lookup(kind, "__getnewargs__") is not MISSING
    is_plain = base in (object, dict, list) or (base is tuple and has_arguments)
    if protocol < 2 or not is_plain or session.lookup(kind, "__getnewargs_ex__") is not MISSING:
        raise Unsupported(f"the call copies a {kind.__name__}")
    arguments = session.call_method(thing, "__getnewargs__") if has_arguments else ()
    state = session.call_method(thing, "__getstate__")
    items = iter(protocols.iterable(session, thing)) if base is list else None
    pairs = iter(session.call_method(thing, "items")) if base is dict else None
    new = session.get_attribute(copyreg, "__newobj__")
    return new, (kind, *arguments), state, items, pairs


@substitute(collections.OrderedDict.__reduce__)
def _reduce_ordered(session: Session, thing: Any) -> Any:
    state = session.call_method(thing, "__getstate__")
    return type(thing), (), state, None, iter(session.call_method(thing, "items"))
