"""A GGUF file's vocabulary without llama.cpp: its special tokens, and the ids of a text."""

from collections.abc import Callable, Iterable
from typing import Any

from gguf import TokenType

from strata.models.gguf.configs import check_architecture
from strata.models.gguf.header import Header, NeedsLlamaCpp, damaged
from strata.text.gguf import pieces
from strata.text.vocabulary import BYTE_TOKEN, byte_level

_CONTROLS = (TokenType.CONTROL, TokenType.UNKNOWN)
_VERBATIM = (*_CONTROLS, TokenType.USER_DEFINED)
_PREFIX = 4

# Files often leave these unmarked, so llama.cpp goes by their spellings.
_ENDINGS = """
    </s> <eos> <EOT> _<EOT> [EOS] [EOT] [e~[ <end_of_turn> <end_of_utterance> <turn|> <|call|>
    <|calls|> <|end|> <|end_of_text|> <|endoftext|> <|eom_id|> <|eot|> <|eot_id|> <|flush|>
    <|ifm|im_end|> <|im_end|> <|return|> <|tool_response> <\uff5cend\u2581of\u2581sentence\uff5c>
"""
# The same for filling in the middle, unless the file names the token under the key.
_INFILL = {
    "fim_pre": "<|fim_prefix|> <fim-prefix> <fim_prefix> <PRE> \u2581<PRE> <|code_prefix|> "
    "<|prefix|> <\uff5cfim\u2581begin\uff5c>",
    "fim_suf": "<|fim_suffix|> <fim-suffix> <fim_suffix> <SUF> \u2581<SUF> <|code_suffix|> "
    "<|suffix|> <\uff5cfim\u2581hole\uff5c>",
    "fim_mid": "<|fim_middle|> <fim-middle> <fim_middle> <MID> \u2581<MID> <|code_middle|> "
    "<|middle|> <\uff5cfim\u2581end\uff5c>",
    "fim_pad": "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]",
    "fim_rep": "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>",
    "fim_sep": "<|file_sep|>",
}
_OLD_KEYS = {"fim_pre": "prefix", "fim_suf": "suffix", "fim_mid": "middle"}
_STOPPING = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_DEFAULT_IDS = {"llama": {"bos": 1, "eos": 2}, "gpt2": {"bos": 11, "eos": 11}}


class GgufVocabulary:
    """Raises `NeedsLlamaCpp` for any that it is not known to read as llama.cpp does."""

    def __init__(self, header: Header) -> None:
        check_architecture(header)
        self._header, self._model = header, header.metadata.get("tokenizer.ggml.model")
        texts = self._list("tokens", str)
        self._texts = [text or f"[EMPTY_{token}]" for token, text in enumerate(texts)]
        self.size = len(texts)
        self._ids = {text: token for token, text in enumerate(self._texts)}
        if len(self._ids) != self.size:
            raise damaged(header.path, "its vocabulary has a token twice")
        self._types = self._of_each("token_type", int, TokenType.NORMAL)
        self._cut, adds_bos = self._cutter()
        self._roles = self._read_roles()
        self.stops = self._read_stops()
        verbatim = [token for token, kind in enumerate(self._types) if kind in _VERBATIM]
        self.controls = {self._texts[t]: t for t in verbatim if self._types[t] in _CONTROLS}
        self._all = _Spellings(self._texts[token] for token in verbatim)
        self._plain = _Spellings({self._texts[token] for token in verbatim} - self.controls.keys())
        self.adds_bos = self._model == "gemma4" or bool(self._get("add_bos_token", adds_bos))
        self._before = self._frame("bos", self.adds_bos)
        self._after = self._frame("eos", self._get("add_eos_token", False))
        spelled = {role: self._texts[token] for role, token in self._roles.items()}
        self.named = {
            f"{role[:3]}_token": spelled.get(role, "") for role in ("bos", "eos", "padding")
        }
        del self._header  # whose merges take much memory

    def encode(self, text: str, *, controls: bool, framed: bool = False) -> list[int]:
        tokens: list[int] = []
        for stretch, is_special in (self._all if controls else self._plain).split(text):
            tokens += [self._ids[stretch]] if is_special else self._cut(stretch)
        return [*self._before, *tokens, *self._after] if framed else tokens

    def token_bytes(self, token: int) -> bytes:
        text, kind = self._texts[token], self._types[token]
        if kind == TokenType.NORMAL:
            if self._model == "gpt2":
                return byte_level(text)
            text = text.replace(pieces.SPACE, " ")
        elif kind not in _VERBATIM:
            byte = BYTE_TOKEN.fullmatch(text) if kind == TokenType.BYTE else None
            return bytes.fromhex(byte[1]) if byte else b""
        return text.encode("utf-8", "surrogateescape")

    def _cutter(self) -> tuple[Callable[[str], list[int]], bool]:
        """And whether such a vocabulary adds a BOS token, where the file does not say."""
        name = str(self._header.metadata.get("general.name")).lower()
        if "phi-3" in name or "phi3" in name or self._get("metaspace.prepend_scheme"):
            raise NeedsLlamaCpp("its tokenizer adds or strips spaces in a way of its own")
        if self._model == "llama":
            scores = self._of_each("scores", int | float, 0)
            adds_space = bool(self._get("add_space_prefix", True))
            return pieces.SentencePieces(self._ids, scores, adds_space), True
        if self._model == "gemma4":
            return pieces.CharacterPairs(self._ids, self._list("merges", str)), True
        if self._model != "gpt2":
            raise NeedsLlamaCpp(f"its tokenizer is of the kind {self._model!r:.40}")
        if not (splitting := pieces.SPLITTINGS.get(str(pre := self._get("pre", "default")))):
            raise NeedsLlamaCpp(f"its pre-tokenizer is {pre!r:.40}")
        return pieces.BytePairs(self._ids, self._list("merges", str), splitting), splitting.adds_bos

    def _read_roles(self) -> dict[str, int]:
        """The ids of `bos`, `eos` and so on. One that is outside the vocabulary is passed over."""
        roles = {}
        for role in "bos", "padding", *_STOPPING, *_OLD_KEYS:
            given = [self._get(f"{key}_token_id") for key in (_OLD_KEYS.get(role, role), role)]
            given.append(_DEFAULT_IDS.get(str(self._model), {}).get(role))
            if valid := [each for each in given if type(each) is int and 0 <= each < self.size]:
                roles[role] = valid[0]
            elif found := self._controls(_INFILL.get(role, ""), most=1):
                roles[role] = found[0]
        return roles

    def _read_stops(self) -> set[int]:
        stops = {self._roles[role] for role in _STOPPING if role in self._roles}
        stops.update(self._controls(_ENDINGS))
        spelled = {self._texts[token] for token in stops}
        # In gpt-oss's format `<|end|>` ends a message, and the reply goes on.
        if spelled & {"<|call|>", "<|calls|>"} and spelled & {"<|return|>", "<|flush|>"}:
            stops.discard(self._ids.get("<|end|>", -1))
        if {"<|tool_response>", "</s>"} <= spelled:  # to Gemma 4 it is a tag of HTML
            stops.remove(self._ids["</s>"])
            self._types[self._ids["</s>"]] = TokenType.NORMAL
        return stops

    def _controls(self, spellings: str, most: int | None = None) -> list[int]:
        """Makes control tokens of those that the vocabulary has."""
        found = [self._ids[text] for text in spellings.split() if text in self._ids][:most]
        for token in found:
            self._types[token] = TokenType.CONTROL
        return found

    def _frame(self, role: str, is_added: object) -> list[int]:
        if is_added and role not in self._roles:
            raise damaged(self._header.path, f"it asks for a {role.upper()} token and names none")
        return [self._roles[role]] if is_added else []

    def _get(self, key: str, default: object = None) -> Any:
        return self._header.metadata.get(f"tokenizer.ggml.{key}", default)

    def _list(self, key: str, kind: Any) -> list[Any]:
        values = self._get(key)
        if not isinstance(values, list) or (values and not isinstance(values[0], kind)):
            raise damaged(self._header.path, f"tokenizer.ggml.{key} is missing or of another type")
        return values

    def _of_each(self, key: str, kind: Any, default: object) -> list[Any]:
        values = [default] * self.size if self._get(key) is None else self._list(key, kind)
        if len(values) < self.size:
            raise damaged(self._header.path, f"tokenizer.ggml.{key} leaves tokens out")
        return values[: self.size]


class _Spellings:
    """Finds special tokens in a text: the longest first, wherever it stands."""

    def __init__(self, spellings: Iterable[str]) -> None:
        self._by_prefix: dict[str, list[str]] = {}  # Gemma has thousands, which start alike
        for spelling in sorted(spellings):
            self._by_prefix.setdefault(spelling[:_PREFIX], []).append(spelling)

    def split(self, text: str) -> list[tuple[str, bool]]:
        """Its stretches, each with whether it is a special token."""
        groups = (group for prefix, group in self._by_prefix.items() if prefix in text)
        present = [spelling for group in groups for spelling in group if spelling in text]
        stretches = [(text, False)] if text else []
        for spelling in sorted(present, key=lambda each: -len(each.encode())):
            whole, stretches = stretches, []
            for stretch, is_special in whole:
                if is_special or spelling not in stretch:
                    stretches.append((stretch, is_special))
                    continue
                for part in stretch.split(spelling):
                    stretches += [(part, False), (spelling, True)] if part else [(spelling, True)]
                stretches.pop()
        return stretches
