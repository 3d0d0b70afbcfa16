"""Decides whether a miss is worth recording. It counts calls, and never looks at a clock."""

from collections.abc import Hashable

_FREE_RECORDINGS = 8
_STREAK = 4
_REMEMBERED_KEYS = 4096
_REMEDY = "Pad or bucket what changes from call to call"
_UNREWARDED = (
    f"the last {_FREE_RECORDINGS} traces were never used again, so a new one waits until its "
    "situation repeats",
    f"{_REMEDY}.",
)


class Budget:
    """A recording costs several eager calls, and pays only if its situation comes back.

    After a few in a row that served no call, a situation has to repeat before it is recorded. At
    the limit it has to repeat back to back, and then takes the place of the longest unused one.
    """

    def __init__(self, max_traces: int) -> None:
        self.max_traces = max_traces
        self._full = (
            f"the function has reached its limit of {max_traces} traces",
            f"{_REMEDY}, or raise `max_traces`.",
        )
        self.unrewarded = 0
        self._seen: set[Hashable] = set()
        self._streak_key: Hashable = None
        self._streak = 0

    def hit(self, is_first: bool) -> None:
        self._streak = 0
        if is_first:
            self.unrewarded = 0

    def refund(self) -> None:
        """Takes back the count of a recorded call that raised, as it says nothing of reuse."""
        self.unrewarded = max(self.unrewarded - 1, 0)

    def refusal(self, key: Hashable, entries: int, key_has_entries: bool) -> tuple[str, str] | None:
        """Returns the reason and the remedy if this miss is not to be recorded."""
        self._streak = self._streak + 1 if key == self._streak_key else 1
        self._streak_key = key
        has_room, excess = entries < self.max_traces, self.unrewarded - _FREE_RECORDINGS
        repeats = key in self._seen and not key_has_entries
        if (has_room and (excess < 0 or repeats)) or self._streak >= _STREAK << max(excess, 0):
            self.unrewarded += 1
            self._streak = 0
            return None
        if len(self._seen) == _REMEMBERED_KEYS:
            self._seen.clear()
        self._seen.add(key)
        return _UNREWARDED if has_room else self._full
