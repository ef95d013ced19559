"""Cuts streamed text at the first stop string."""

from collections.abc import Sequence

# A control token has no text, so a lone surrogate, which no decoded text holds, stands for it here.
_MARKS = range(0xD800, 0xE000)
_WITHOUT_MARKS = dict.fromkeys(_MARKS)


class StopFilter:
    """Holds back text that may start a stop string. A control token's spelling also matches the token."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._spelt = list(stops)
        self._marked = list(stops)  # with a mark for each control token that has come
        self._stops = {stop: stop for stop in stops}  # from what is searched for, to its spelling
        self._marks: dict[str, str] = {}
        self._held = ""
        self.found: str | None = None  # the stop string that ended the text

    def mark(self, spelling: str) -> str:
        """Return what to push for a control token, which is nothing unless a stop string names it."""
        if spelling and spelling not in self._marks and any(spelling in stop for stop in self._spelt):
            self._marks[spelling] = mark = chr(_MARKS[len(self._marks) % len(_MARKS)])
            self._marked = [stop.replace(spelling, mark) for stop in self._marked]
            self._stops = dict(zip([*self._spelt, *self._marked], self._spelt * 2, strict=True))
        return self._marks.get(spelling, "")

    def push(self, text: str, last: bool = False) -> str:
        """Return the text that is now known to come before any stop string."""
        if self.found:
            return ""
        if not self._stops:
            return text
        text = self._held + text
        if starts := [(start, stop) for stop in self._stops if (start := text.find(stop)) >= 0]:
            cut, stop = min(starts)
            self.found = self._stops[stop]
        elif last:
            cut = len(text)
        else:
            unsure = (i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in self._stops))
            cut = next(unsure, len(text))
        self._held = text[cut:]
        return text[:cut].translate(_WITHOUT_MARKS) if self._marks else text[:cut]
