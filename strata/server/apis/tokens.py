"""The routes that need only the tokenizer. The first three have llama-server's shapes."""

from abc import abstractmethod
from typing import Annotated

from pydantic import Field, StrictInt

from strata.chat.ask import Json
from strata.chat.prompter import Prompter
from strata.errors import InputError
from strata.server.apis.body import JsonBody, Many
from strata.server.apis.chat import ChatBody
from strata.server.apis.completions import Ids
from strata.server.apis.messages_body import MessagesBody
from strata.server.apis.writer import json_parts
from strata.text import Tokenizer

MAX_CHARACTERS = 2**21  # a tokenizer takes over 100 bytes for each
MAX_PARTS = 2**16


class Query(JsonBody):
    @classmethod
    def answered(cls, raw: bytes, prompter: Prompter) -> str:
        """From a request's bytes to the response's JSON. A server runs it off the event loop."""
        return "".join(json_parts(cls.read(raw).answer(prompter)))

    @abstractmethod
    def answer(self, prompter: Prompter) -> Json: ...


class TokenizeBody(Query):
    content: str | Annotated[Many[str | StrictInt], Field(max_length=MAX_PARTS)]
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False

    def answer(self, prompter: Prompter) -> Json:
        tokenizer, tokens = prompter.tokenizer, []
        parts = [self.content] if isinstance(self.content, str) else self.content
        if sum(len(part) for part in parts if isinstance(part, str)) > MAX_CHARACTERS:
            raise InputError(f"content: at most {MAX_CHARACTERS} characters")
        for index, part in enumerate(parts):
            if isinstance(part, int):
                tokens += _known([part], tokenizer)
            else:
                framed = self.add_special and index == 0
                tokens += tokenizer.vocabulary.encode(
                    part, controls=self.parse_special, framed=framed
                )
        if not self.with_pieces:
            return {"tokens": tokens}
        return {"tokens": ({"id": id, "piece": _piece(tokenizer.token_bytes(id))} for id in tokens)}


class DetokenizeBody(Query):
    tokens: Ids

    def answer(self, prompter: Prompter) -> Json:
        tokenizer, text = prompter.tokenizer, bytearray()
        for token in _known(self.tokens, tokenizer):
            text += tokenizer.token_bytes(token)
            if len(text) > 4 * MAX_CHARACTERS:
                raise InputError(f"tokens: they spell over {4 * MAX_CHARACTERS} bytes")
        return {"content": text.decode(errors="replace")}


class ApplyTemplateBody(ChatBody, Query):
    def answer(self, prompter: Prompter) -> Json:
        chat, _ = prompter.noted(self.chat(), self.loop_level)
        return {"prompt": prompter.renderer.text(chat)}


class CountTokensBody(MessagesBody, Query):
    def answer(self, prompter: Prompter) -> Json:
        chat, _ = prompter.noted(self.chat(), self.loop_level)
        return {"input_tokens": prompter.renderer.count(chat)}


QUERIES: dict[str, type[Query]] = {
    "/tokenize": TokenizeBody,
    "/detokenize": DetokenizeBody,
    "/apply-template": ApplyTemplateBody,
    "/v1/messages/count_tokens": CountTokensBody,
}


def _known(tokens: list[int], tokenizer: Tokenizer) -> list[int]:
    for token in tokens:
        if not 0 <= token < tokenizer.size:
            raise InputError(f"token {token} is not in the vocabulary of {tokenizer.size}")
    return tokens


def _piece(spelling: bytes) -> str | list[int]:
    """Part of a character is given as its bytes."""
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return list(spelling)
