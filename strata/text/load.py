"""Finds the tokenizer of a hub name, a folder or a GGUF file."""

import os
from pathlib import Path

from strata.encoding import as_text
from strata.errors import InputError
from strata.models.names import is_gguf
from strata.text.tokenizer import Tokenizer

_MAX_TEMPLATE_BYTES = 2**20


def load_tokenizer(
    name: str | os.PathLike[str],
    *,
    chat_template: str | None = None,
    trust_remote_code: bool = False,
) -> Tokenizer:
    """`chat_template` is Jinja source that replaces the model's own."""
    name = os.fspath(name)
    if is_gguf(name):
        from strata.text.gguf.load import read_tokenizer

        tokenizer = read_tokenizer(name)
    else:
        from strata.text.pretrained import read_pretrained

        tokenizer = read_pretrained(name, trust_remote_code)
    if chat_template is not None:
        tokenizer.template = tokenizer.template.replaced(chat_template)
    return tokenizer


def read_template(path: str | os.PathLike[str] | None) -> str | None:
    """The source in the file that `--chat-template` names."""
    if path is None:
        return None
    try:
        with Path(path).expanduser().open("rb") as file:
            raw = file.read(_MAX_TEMPLATE_BYTES + 1)
        text = as_text(raw).read()
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        message = f"--chat-template: cannot read the file {path!s:.200} as UTF-8 text: {reason}"
        raise InputError(message) from None
    if len(raw) > _MAX_TEMPLATE_BYTES or "messages" not in text or "{%" not in text:
        raise InputError(f"--chat-template: {path} is not a Jinja template that reads `messages`")
    return text
