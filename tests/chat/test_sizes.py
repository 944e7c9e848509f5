"""Huge requests and replies are worked on in slices. The tests count work, not time."""

import asyncio
import json
import math
import sys
from itertools import pairwise
from types import SimpleNamespace

import pytest

from strata.chat.blocks import ReplyReader
from strata.chat.prompter import Prompter
from strata.config import ChatConfig
from strata.core.request import Done, Token
from strata.errors import ContextError, InputError
from strata.server.apis.body import read_json
from strata.server.apis.chat import ChatBody, ChatWriter
from strata.server.apis.completions import CompletionsBody, CompletionsWriter
from strata.server.apis.messages_body import MessagesBody
from strata.server.apis.responses_body import ResponsesBody
from strata.server.apis.responses_writer import ResponsesWriter
from strata.server.apis.tokens import CountTokensBody, TokenizeBody
from strata.server.choice import Choice
from strata.server.relay import Relay
from strata.text import load_tokenizer
from tests.support.scripted import scripted_tokenizer
from tests.support.served import TEMPLATES, user

HERMES = (TEMPLATES / "hermes.jinja").read_text()
CONTEXT = 2**18


@pytest.fixture
def counting():
    """A prompter whose `sizes` are those of the texts that it has tokenised."""
    tokenizer = scripted_tokenizer(HERMES)
    prompter = Prompter(tokenizer, ChatConfig())
    prompter.sizes = []

    def encode(text, **_):
        prompter.sizes.append(len(text))
        return range(len(text) // 2)

    tokenizer.vocabulary.encode = encode
    return prompter


def past_call(text):
    call = {"type": "tool_use", "name": "write", "input": {"content": text}}
    return json.dumps(
        {"messages": [*user("Hi"), {"role": "assistant", "content": [call]}]}
    ).encode()


@pytest.mark.parametrize("word", ["word ", "x"])
def test_a_huge_past_call_is_refused_early_and_counted_in_slices(counting, word):
    raw = past_call(word * (9_000_000 // len(word)))
    with pytest.raises(ContextError, match=r"about 4\d{6} tokens"):
        counting.orders(MessagesBody.read(raw).ask(), CONTEXT)
    assert sum(counting.sizes) < 3 * CONTEXT
    assert json.loads(CountTokensBody.answered(raw, counting))["input_tokens"] > 4_490_000
    assert max(counting.sizes) <= 2**16


def test_counting_in_slices_is_exact_for_prose():
    prompter = Prompter(load_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct"), ChatConfig())
    text = "".join(f"Line {number}, with  some words.\n    And more.\n" for number in range(4000))
    chat = MessagesBody(messages=user(text)).chat()
    assert prompter.renderer.count(chat) == len(prompter.tokenizer.chat(user(text)))


def test_too_much_text_to_tokenize_is_refused_before_it_is(counting):
    with pytest.raises(InputError, match="at most 2097152 characters"):
        TokenizeBody.answered(json.dumps({"content": "x" * (2**21 + 1)}).encode(), counting)
    assert counting.sizes == []


def test_punctuation_in_strings_is_not_counted_as_values():
    text = '\\"[{,' * 2**20 + "\\"
    assert read_json(json.dumps([text, text]).encode()) == [text, text]
    with pytest.raises(InputError, match="values"):
        read_json(json.dumps([text, *[0] * 2**20, 0]).encode())


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("body", "writer"),
    [
        (ChatBody(messages=user("Hi"), top_logprobs=20), ChatWriter),
        (CompletionsBody(prompt="Hi", logprobs=20), CompletionsWriter),
        (ResponsesBody(input="Hi", top_logprobs=20), ResponsesWriter),
    ],
)
def test_long_logprobs_are_written_in_slices_with_other_work_between(body, writer, stream):
    body, tokenizer = body.model_copy(update={"stream": stream}), scripted_tokenizer()
    [order] = Prompter(tokenizer, ChatConfig()).orders(ask := body.ask(), 4096)
    choice = Choice(0, order, ask, tokenizer)
    choice.ticket = SimpleNamespace(
        reused=0, moves=0, replica=0, attempts=SimpleNamespace(retries=0)
    )
    token = Token(110, -1.0, [(other, -2.0) for other in range(100, 120)])
    spelled, turns, bodies = [0], [], []
    tokenizer.token_bytes = lambda token: spelled.__setitem__(0, spelled[0] + 1) or bytes([token])

    class Finishing(SimpleNamespace):
        def events(self):
            for _ in range(500):
                yield from ((choice, event) for event in choice.take(token))
            yield from ((choice, event) for event in choice.finish(Done(cause="max_tokens")))
            self.finished = True

    async def main():
        counts = dict.fromkeys(("prompt_tokens", "cached_tokens", "tokens", "reasoning_tokens"), 0)
        generation = Finishing(
            choices=[choice], finished=False, begun=True, news=asyncio.Event(), **counts
        )
        generation.cancel = lambda: None
        generation.news.set()

        async def send(message):
            bodies.append(message.get("body", b""))

        relay = Relay(writer(body, generation, "model"), lambda outcome: None)
        task = asyncio.create_task(relay({}, asyncio.Event().wait, send))
        while not task.done():
            turns.append(spelled[0])
            await asyncio.sleep(0)
        turns.append(spelled[0])

    asyncio.run(main())
    assert turns[-1] > 10_000 and max(b - a for a, b in pairwise(turns)) < 5_000
    text = b"".join(bodies).decode()
    for each in [line[6:] for line in text.splitlines() if line[6:7] == "{"] if stream else [text]:
        assert "error" not in json.loads(each) or json.loads(each)["error"] is None


def test_a_reply_keeps_its_logprobs_exactly_in_a_few_objects_a_token():
    tokenizer, ask = scripted_tokenizer(), ChatBody(messages=user("Hi"), top_logprobs=20).ask()
    [order] = Prompter(tokenizer, ChatConfig()).orders(ask, 4096)
    reader, before = ReplyReader(order, tokenizer, tells_faults=False), sys.getallocatedblocks()
    for index in range(1000):
        top = [(200_000 + other, -other / (index + 3)) for other in range(19)] + [(7, -math.inf)]
        list(reader.take(Token(110, -1.0, top)))
    assert sys.getallocatedblocks() - before < 5 * 1000  # as tuples, 60 a token
    assert len(reader.scores) == 1000 and reader.scores[-1].top == top
