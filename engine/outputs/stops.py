"""Finds stop strings in streamed text."""

from collections.abc import Iterable


class StopStrings:
    """Matches stop strings across chunks, holding back only an ending that could begin one."""

    def __init__(self, stops: Iterable[str], *, keep_stop: bool) -> None:
        self._stops = sorted(set(stops), key=len)
        self._initials = frozenset(stop[0] for stop in self._stops)
        self._keep_stop = keep_stop
        self._held = ""

    def feed(self, text: str, *, can_stop: bool = True) -> tuple[str, str | None]:
        """Returns the text that is now safe to send, and the stop string that matched, if any.

        Of several matches, the first to start wins, and then the shortest. `can_stop` is false until `min_tokens` is
        reached.
        """
        pending = self._held + text
        if self._initials.isdisjoint(pending):  # as with most tokens
            return text, None
        # A match must end in the new text: one that ended earlier came while `can_stop` was false.
        starts = {stop: pending.find(stop, max(0, len(self._held) - len(stop) + 1)) for stop in self._stops}
        if can_stop and (matched := [stop for stop, start in starts.items() if start >= 0]):
            stop = min(matched, key=starts.__getitem__)
            self._held = ""
            return pending[: starts[stop] + len(stop) * self._keep_stop], stop
        safe = next(start for start in range(len(pending) + 1) if self._could_begin_a_stop(pending[start:]))
        self._held = pending[safe:]
        return pending[:safe], None

    def release(self) -> str:
        """Returns the text that was held back, and forgets it."""
        held, self._held = self._held, ""
        return held

    def _could_begin_a_stop(self, ending: str) -> bool:
        return any(stop.startswith(ending) and stop != ending for stop in self._stops)
