"""What rewritten code reports to on this thread."""

from __future__ import annotations

import threading
from collections.abc import Callable
from types import FunctionType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from thunder_compiler.capture.session import Session


class _Current(threading.local):
    session: Session | None = None
    # Without a session: given what is about to be called, what to call instead.
    router: Callable[[Any], Any] | None = None


current = _Current()

CACHE = "_thunder_cache"  # the attribute in which a jitted function holds its cache


def cache_of(fn: Any) -> Any:
    """The cache of a jitted function, or None. `functools.wraps` copies the attribute to others."""
    cache = fn.__dict__.get(CACHE) if type(fn) is FunctionType else None
    return cache if cache is not None and cache.entry_code is fn.__code__ else None


def observed(fn: Any) -> Callable[..., Any]:
    """`fn` as a callback for C code, which may also call it when the capture is over."""

    def callback(*args: Any, **kwargs: Any) -> Any:
        session = current.session
        return (session.callee(fn) if session else fn)(*args, **kwargs)

    return callback
