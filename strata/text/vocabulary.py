"""A vocabulary on the `tokenizers` library."""

import re
from functools import cached_property

import tokenizers

BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_LOOKS_SPECIAL = re.compile(r"<[|\uff5c].+[|\uff5c]>")

# Byte-level BPE shows a printable byte as itself, and the others as U+0100 onwards.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE = [byte for byte in range(0x100) if byte not in _PRINTABLE]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE}
_BYTE_OF |= {chr(0x100 + index): byte for index, byte in enumerate(_UNPRINTABLE)}


def byte_level(piece: str) -> bytes:
    """What a piece of a byte-level BPE spells."""
    if all(character in _BYTE_OF for character in piece):
        return bytes(map(_BYTE_OF.__getitem__, piece))
    return piece.encode()


class JsonVocabulary:
    def __init__(self, tokenizer_json: str) -> None:
        self._backend = tokenizers.Tokenizer.from_str(tokenizer_json)
        self._backend.no_padding()
        self._backend.no_truncation()
        self._added = self._backend.get_added_tokens_decoder()
        self._decoder_steps = repr(self._backend.decoder)
        self._spellings: dict[int, bytes] = {}
        # Some models leave their role tokens unflagged. llama.cpp's converter takes this view too.
        self.controls = {
            added.content: token
            for token, added in self._added.items()
            if added.special or _LOOKS_SPECIAL.fullmatch(added.content)
        }
        self.size = max(self._backend.get_vocab().values(), default=-1) + 1

    def encode(self, text: str, *, controls: bool, framed: bool = False) -> list[int]:
        backend = self._backend if controls else self._plain_backend
        # The batch form lets other threads run meanwhile, and computes no offsets.
        ids: list[int] = backend.encode_batch_fast([text], add_special_tokens=framed)[0].ids
        return ids

    def token_bytes(self, token: int) -> bytes:
        if (spelling := self._spellings.get(token)) is None:
            spelling = self._spellings[token] = self._spell(token)
        return spelling

    @cached_property
    def _plain_backend(self) -> tokenizers.Tokenizer:
        """A copy, because the switch is state that threads would share."""
        backend = tokenizers.Tokenizer.from_str(self._backend.to_str())
        backend.add_special_tokens(list(self.controls))
        backend.encode_special_tokens = True
        return backend

    def _spell(self, token: int) -> bytes:
        piece: str = self._backend.id_to_token(token) or ""
        if "ByteLevel" in self._decoder_steps:
            return piece.encode() if token in self._added else byte_level(piece)
        if "ByteFallback" in self._decoder_steps and (byte := BYTE_TOKEN.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        if self.controls.get(piece) == token:
            return piece.encode()
        # Decoders treat a text's first token apart, so show them this one in second place.
        decoder = self._backend.decoder
        text: str = decoder.decode(["a", piece]) if decoder else f"a {piece}"
        return text.removeprefix("a").encode()
