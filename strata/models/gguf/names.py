"""Which model names mean a GGUF file."""

import re
from pathlib import Path

MAGIC = b"GGUF"
HUB_NAME = re.compile(r"(?P<repo>[\w.-]+/[\w.-]+):(?P<quant>[\w./-]+)")


def is_gguf(name: str) -> bool:
    """A `.gguf` path, a file that starts like one whatever its name, or `owner/repo:QUANT`."""
    path = Path(name).expanduser()
    try:
        if path.is_dir():
            return False
        with path.open("rb") as file:
            if file.read(len(MAGIC)) == MAGIC:
                return True
    except (OSError, ValueError):
        pass
    return name.lower().endswith(".gguf") or HUB_NAME.fullmatch(name) is not None
