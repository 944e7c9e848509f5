"""Turns a reply's tokens into text as they come, at a cost that does not grow with the reply."""

import codecs
from collections.abc import Callable, Iterable


class StopStrings:
    """Ends a text at a stop string, and holds back any text that may yet become one.

    Of several stop strings, the one that starts first wins, however the text was cut into pieces.
    """

    def __init__(self, stops: Iterable[str]) -> None:
        self.found: str | None = None
        """Once it is set, no more text comes."""
        self._held = ""
        self._stops_by_initial: dict[str, list[str]] = {}
        for stop in sorted(filter(None, stops), key=len):
            self._stops_by_initial.setdefault(stop[0], []).append(stop)

    def release(self, new_text: str, *, final: bool) -> str:
        """The text that is now certain."""
        if self.found is not None:
            return ""
        text = self._held + new_text
        end = self._first_stop(text, final) if self._stops_by_initial else len(text)
        self._held = text[end:]
        return text[:end]

    def _first_stop(self, text: str, final: bool) -> int:
        """Where a stop string starts or may yet start; the text's end if nowhere."""
        for start, character in enumerate(text):
            for stop in self._stops_by_initial.get(character, ()):
                if text.startswith(stop, start):
                    self.found = stop
                    return start
                if not final and len(text) - start < len(stop) and stop.startswith(text[start:]):
                    return start
        return len(text)


class Detokenizer:
    """Holds back half a character."""

    def __init__(self, spell: Callable[[int], bytes], *, drop_space: bool) -> None:
        self._spell = spell
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._drop_space = drop_space

    def push(self, token: int) -> str:
        """The text that this token makes certain; often a word, sometimes nothing."""
        piece = self._spell(token)
        if piece and self._drop_space:
            piece, self._drop_space = piece.removeprefix(b" "), False
        return self._decoder.decode(piece)

    def flush(self) -> str:
        """What was held back, when the reply has ended."""
        return self._decoder.decode(b"", final=True)
