"""llama.cpp's own tokenizer, for the files whose vocabulary Strata does not know."""

import ctypes
from pathlib import Path

from strata.errors import ModelError
from strata.models.gguf.library import llama
from strata.models.gguf.weights import Weights


class NativeVocabulary:
    def __init__(self, path: Path) -> None:
        api = self._api = llama()
        self._weights = Weights(path, vocab_only=True, n_gpu_layers=0)  # owns the handle's memory
        handle = self._handle = self._weights.vocabulary
        if api.llama_vocab_type(handle) == api.LLAMA_VOCAB_TYPE_NONE:
            raise ModelError(f"{path} holds no tokenizer")
        self.size: int = api.llama_vocab_n_tokens(handle)
        special = api.LLAMA_TOKEN_ATTR_CONTROL | api.LLAMA_TOKEN_ATTR_UNKNOWN
        self.controls = {
            self._spelling(token): token
            for token in range(self.size)
            if api.llama_vocab_get_attr(handle, token) & special
        }
        self.stops = {token for token in range(self.size) if api.llama_vocab_is_eog(handle, token)}
        self.named = {
            "bos_token": self._spelling(api.llama_vocab_bos(handle)),
            "eos_token": self._spelling(api.llama_vocab_eos(handle)),
            "pad_token": self._spelling(api.llama_vocab_pad(handle)),
        }
        self.adds_bos: bool = api.llama_vocab_get_add_bos(handle)

    def encode(self, text: str, *, controls: bool, framed: bool = False) -> list[int]:
        data = text.encode()
        room = len(data) + 8  # a token a byte is the rule's worst case; else llama.cpp asks again
        while True:
            tokens = (ctypes.c_int32 * room)()
            count = self._api.llama_tokenize(
                self._handle, data, len(data), tokens, room, framed, controls
            )
            if count >= 0:
                return list(tokens[:count])
            room = -count

    def token_bytes(self, token: int) -> bytes:
        room = 64
        while True:
            piece = ctypes.create_string_buffer(room)
            length = self._api.llama_token_to_piece(self._handle, token, piece, room, 0, True)
            if length >= 0:
                return piece.raw[:length]
            room = -length

    def _spelling(self, token: int) -> str:
        """Of a special token; empty for -1, which stands for one that the file lacks."""
        return self.token_bytes(token).decode(errors="replace") if token >= 0 else ""
