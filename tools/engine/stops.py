"""Cut streamed text at the first stop string."""

from collections.abc import Sequence


class StopFilter:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._held = stops, ""
        self.stopped = False

    def push(self, text: str, last: bool = False) -> str:
        """The text that is now known to come before any stop string."""
        if self.stopped:
            return ""
        text = self._held + text
        if starts := [start for stop in self._stops if (start := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(starts)]
        unsure = (i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in self._stops))
        cut = len(text) if last else next(unsure, len(text))
        self._held = text[cut:]
        return text[:cut]
