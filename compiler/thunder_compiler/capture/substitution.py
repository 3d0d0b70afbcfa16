"""Functions that a capture runs its own way."""

from collections.abc import Callable
from typing import Any, TypeVar

Substitute = TypeVar("Substitute", bound=Callable[..., Any])

_by_id: dict[int, tuple[Any, Callable[..., Any]]] = {}
_getters: dict[str, Callable[..., Any]] = {}
_setters: dict[str, Callable[..., Any]] = {}


def substitute(*originals: Any) -> Callable[[Substitute], Substitute]:
    """While a call is captured, run `fn(session, *args, **kwargs)` in place of each original.

    An original is a function, a class, or a method as it stands in its class's `__dict__`. If `fn`
    raises `Unsupported`, which it may do only before it has had any effect, the capture gives up
    and the original is called.
    """

    def register(fn: Substitute) -> Substitute:
        for original in originals:
            _by_id[id(original)] = (original, fn)
        return fn

    return register


def find(original: Any) -> Callable[..., Any] | None:
    entry = _by_id.get(id(original))
    return entry[1] if entry else None


def tensor_attribute(*names: str, write: bool = False) -> Callable[[Substitute], Substitute]:
    """The same for reading (`fn(session, tensor, name)`) or writing a tensor's built-in attribute.

    A write is `fn(session, tensor, name, new)`.
    """

    def register(fn: Substitute) -> Substitute:
        (_setters if write else _getters).update(dict.fromkeys(names, fn))
        return fn

    return register


def find_attribute(name: str, write: bool = False) -> Callable[..., Any] | None:
    return (_setters if write else _getters).get(name)
