"""Turns what a user gives into well-formed text."""

import io
import re
from typing import Any

_MARKED = {rb"\xff\xfe|\xfe\xff": "utf-16"}
# Logs come from many programs. With no byte-order mark, the first character's zeros tell.
_OF_LOGS = {
    rb"\xff\xfe\0\0|\0\0\xfe\xff": "utf-32",
    **_MARKED,
    rb"[^\0]\0\0\0": "utf-32-le",
    rb"\0\0\0[^\0]": "utf-32-be",
    rb"[^\0]\0": "utf-16-le",
    rb"\0[^\0]": "utf-16-be",
    rb"": "utf-8",
}


def as_text(source: Any, *, log: bool = False) -> io.TextIOWrapper:
    """Bytes, or a stream that can `peek`, as UTF-8 or marked UTF-16 with every line end a newline.

    A `log` may also be UTF-32 or unmarked, and its stray bytes become surrogates, not errors.
    """
    if isinstance(source, bytes):
        source = io.BufferedReader(io.BytesIO(source))
    head, known = source.peek(4), _OF_LOGS if log else _MARKED
    encoding = next((name for mark, name in known.items() if re.match(mark, head)), "utf-8-sig")
    return io.TextIOWrapper(source, encoding, "surrogateescape" if log else "strict")


def well_formed(text: str) -> str:
    """JavaScript clients and JSON escapes can cut a surrogate pair, which UTF-8 cannot hold."""
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
