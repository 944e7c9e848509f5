"""The new names in `strata`, and the new methods, keywords and fields."""

import asyncio
import math
from typing import Literal

import numpy as np
import pytest
from pydantic import BaseModel

import strata
from strata import LLM, History, InputError, Logprobs, Sampler, Sampling, TokenLogprob, ToolCall

A, END = ord("a"), 257
ONLY_A = Sampling(temperature=0, logit_bias={A: 50})
# No white space where a grammar allows it, and a brace or the end of the turn as soon as it does.
TERSE = Sampling(temperature=0, logit_bias={END: 50, 125: 10, 9: -30, 10: -20, 13: -30, 32: -20})
SCHEMA = {
    "type": "object",
    "properties": {"x": {"enum": [7]}},
    "required": ["x"],
    "additionalProperties": False,
}
TOOL_FORMATS = """apertus apriel cohere deepseek-v3 deepseek-v3.1 deepseek-v3.2 deepseek-v4
    deepseek-v4.1 functionary gemma4 gigachat glm gpt-oss granite-3 hermes hunyuan inkling
    k2-horizon kimi-k2 kimi-k3 lfm lfm-unescaped llama llama4 llama4-unescaped minimax-m1 minimax-m2
    minimax-m3 mistral mistral-nemo muse nemotron-v2 olmo qwen-xml seed-oss solar"""


class Seven(BaseModel, extra="forbid"):
    x: Literal[7]


def f(x: int):
    """Does it.

    Args:
        x: A number. (choices: [7])
    """


@pytest.fixture(scope="module")
def llm(tiny_model, stored, tmp_path_factory):
    keywords = {
        "runner": "auto",
        "kv_dtype": "int8",
        "kv_cache_mib": 1,
        "memory_share": 0.5,
        "cache_dir": str(tmp_path_factory.mktemp("kv")),
        "cache_dir_mib": 1,
        "mtp": False,
        "loop_break": "agent",
        "loop_break_hold": 0,
        "chat_template": stored / "chat.jinja",
        "chat_template_kwargs": {"note": "12345"},
        "thinking_budget": 2,
        "tool_format": "hermes",
        "strict_tools": True,
    }
    with LLM(tiny_model, device="cpu", context=1024, slots=2, **keywords) as opened:
        yield opened


def test_names_are_exported():
    assert {"History", "Logprobs", "TokenLogprob", "ToolCall"} <= set(strata.__all__)
    assert ToolCall(name="f", arguments={}).id == ""
    assert TokenLogprob(token=A, text="a", logprob=-1.0).top == []


def test_batch_and_complete(llm):
    replies = llm.batch(["Hi", [{"role": "user", "content": "Hello"}]], ONLY_A, max_tokens=2)
    assert [reply.content for reply in replies] == ["aa", "aa"]
    assert replies[1].prompt_tokens == replies[0].prompt_tokens + 3
    for prompt in "Hi", [72, 105]:
        reply = llm.complete(prompt, sampling=ONLY_A, max_tokens=3, stop="b", logprobs=True)
        assert (reply.text, reply.prompt_tokens, len(reply.logprobs)) == ("aaa", 2, 3)


def test_asyncio(llm):
    async def both():
        pieces = [piece async for piece in llm.stream("Hi", ONLY_A, max_tokens=3)]
        return "".join(pieces), (await llm.achat("Hi", sampling=ONLY_A, max_tokens=2)).text

    assert asyncio.run(both()) == ("aaa", "aa")


def test_logprobs(llm):
    [only] = llm.chat("Hi", ONLY_A, max_tokens=1, logprobs=2).logprobs
    assert (only.token, only.text, len(only.top)) == (A, "a", 2)
    assert only.logprob <= only.top[0].logprob < 0


@pytest.mark.parametrize("schema", [SCHEMA, Seven])
def test_schema(llm, schema):
    reply = llm.chat("Hi", TERSE, max_tokens=64, schema=schema)
    assert Seven.model_validate_json(reply.content).x == 7


@pytest.mark.parametrize(
    ("tool", "choice"),
    [
        ({"type": "function", "function": {"name": "f", "parameters": SCHEMA}}, "required"),
        ({"name": "f", "input_schema": SCHEMA}, "f"),
        (f, "f"),
    ],
)
def test_a_round_trip_with_tools(llm, tool, choice):
    messages = [{"role": "user", "content": "Hi"}]
    reply = llm.chat(messages, TERSE, max_tokens=128, tools=[tool], tool_choice=choice)
    [call] = reply.tool_calls
    assert (call.name, call.arguments, reply.repairs) == ("f", {"x": 7}, [])
    messages += [reply.message, {"role": "tool", "tool_call_id": call.id, "content": "8"}]
    later = llm.chat(messages, ONLY_A, max_tokens=1, tools=[tool], tool_choice="auto")
    unarmed = llm.chat(messages, ONLY_A, max_tokens=1, tools=[tool], tool_choice="none")
    assert later.prompt_tokens > max(reply.prompt_tokens, unarmed.prompt_tokens)


@pytest.mark.parametrize(("budget", "thought"), [(None, 2), (4, 4), (-1, 20)])
def test_thinking_budget(llm, budget, thought):
    keywords = {"chat_template_kwargs": {"ponder": True}, "thinking_budget": budget}
    assert llm.chat("Hi", ONLY_A, max_tokens=20, **keywords).reasoning == "a" * thought


def test_a_call_overrides_the_templates_switches(llm):
    usual = llm.chat("Hi", max_tokens=1).prompt_tokens
    assert (
        llm.chat("Hi", max_tokens=1, chat_template_kwargs={"note": ""}).prompt_tokens == usual - 5
    )


def test_every_tool_format_is_offered(tiny_model):
    with pytest.raises(InputError) as refusal:
        LLM(tiny_model, device="cpu", context=64, tool_format="nonsense")
    assert set(TOOL_FORMATS.split()) <= set(str(refusal.value).replace(",", " ").split())


def test_history():
    sampler, logits = Sampler("numpy"), np.array([[5, 4, 3, 2, 1, 0.5]], np.float32)
    sampling = Sampling(temperature=0, repetition_penalty=100)
    history = History(prompt=[0], reply=[1])
    assert sampler.sample(logits, sampling, 2, history=history).tokens == [2]
    history.append(token=2)
    history.extend(tokens=[3])
    assert sampler.verify(logits, [], sampling, 4, history=history).tokens == [4]
    assert sampler.sample(logits, sampling, 0, history=History()).tokens == [0]


def test_the_samplers_logprobs():
    sampler, greedy = Sampler("numpy"), Sampling(temperature=0)
    logits = np.log(np.array([[0.25, 0.75]], np.float32))
    [scores] = sampler.sample(logits, greedy, 0, logprobs=2).logprobs
    assert isinstance(scores, Logprobs) and tuple(scores) == (scores.picked, scores.top)
    assert scores.picked == pytest.approx(math.log(0.75), abs=3e-5)
    assert [token for token, _ in scores.top] == [1, 0]
    assert sampler.verify(logits, [], greedy, 0, logprobs=2).logprobs == [scores]


def test_a_prompt_past_the_context_has_an_error_of_its_own(llm):
    with pytest.raises(strata.ContextError) as raised:
        llm.chat("a" * 100_000)
    assert isinstance(raised.value, InputError)


def test_async_with_cancels_the_rest(llm):
    async def first_piece():
        async with llm.stream("Hi", ONLY_A) as stream:
            async for _ in stream:
                break
        return stream.reply.cause

    assert asyncio.run(first_piece()) == "cancel"
