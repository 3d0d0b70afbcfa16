"""News of compilations, for whoever shows progress. A cache hit sends none."""

from collections.abc import Callable
from typing import Literal

from thunder_compiler.runtime.record import Record

Event = Literal["recording", "recorded", "compiling", "compiled", "fell back"]
Listener = Callable[[Record, Event, str], None]

listeners: list[Listener] = []


def announce(record: Record, event: Event, detail: str = "") -> None:
    """`compiling` is sent before each pass, with its name as the detail."""
    for listener in tuple(listeners):
        listener(record, event, detail)
