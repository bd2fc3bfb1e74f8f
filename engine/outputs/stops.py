"""Stop strings in a growing text. Only an ending that could begin a stop is held back."""

from collections.abc import Iterable


class StopStrings:
    def __init__(self, stops: Iterable[str], *, keep_stop: bool) -> None:
        self._stops = sorted(set(stops), key=len)
        self._keep_stop = keep_stop
        self._held = ""

    def feed(self, text: str, *, can_stop: bool = True) -> tuple[str, str | None]:
        """The text that is now safe to send, and the stop that matched: the first to start, then the shortest."""
        if not self._stops:
            return text, None
        pending = self._held + text
        # A match must end in the new text: one that ended earlier came before the stops were armed.
        starts = {stop: pending.find(stop, max(0, len(self._held) - len(stop) + 1)) for stop in self._stops}
        if can_stop and (matched := [stop for stop, start in starts.items() if start >= 0]):
            stop = min(matched, key=starts.__getitem__)
            self._held = ""
            return pending[: starts[stop] + len(stop) * self._keep_stop], stop
        safe = next(start for start in range(len(pending) + 1) if self._could_begin_a_stop(pending[start:]))
        self._held = pending[safe:]
        return pending[:safe], None

    def release(self) -> str:
        held, self._held = self._held, ""
        return held

    def _could_begin_a_stop(self, ending: str) -> bool:
        return any(stop.startswith(ending) and stop != ending for stop in self._stops)
