"""SmolLM2-135M behind the server, with a Hermes-style template and calls forced by the grammar."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pydantic
import pytest

from tests.server.test_guard import check_the_story_of_two_fires
from tests.server.tools import ANTHROPIC_TOOLS, CHAT_TOOLS, RESPONSES_TOOLS, fits_weather
from tests.support.served import FIRE, Served, user

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM = "You are a travel assistant.\n" + "".join(
    f"Rule {number}: check the weather before advising on trip {number * 37}, and be brief.\n"
    for number in range(60)
)


@pytest.fixture(scope="module")
def smol():
    with Served("--slots=2", "--device=cpu", model=MODEL, template="hermes") as served:
        yield served


def test_an_answer_and_a_parsed_schema(smol):
    class Capital(pydantic.BaseModel):
        city: str = pydantic.Field(max_length=12)

    question = "What is the capital of France?"
    assert "Paris" in smol.chat(question, temperature=0, max_tokens=12).choices[0].message.content
    reply = smol.openai.chat.completions.parse(
        model="any", messages=user(question), temperature=0, response_format=Capital
    )
    assert reply.choices[0].message.parsed == Capital(city="Paris")


def test_a_forced_call_through_each_accumulator(smol):
    asked = {"model": "any", "extra_body": {"temperature": 0}}
    messages, choice = user("Weather in Oslo?"), {"type": "function", "name": "weather"}
    with smol.openai.chat.completions.stream(
        messages=messages, tools=CHAT_TOOLS, tool_choice=choice, **asked
    ) as stream:
        (call,) = stream.get_final_completion().choices[0].message.tool_calls
    with smol.openai.responses.stream(
        input=messages, tools=RESPONSES_TOOLS, tool_choice=choice, **asked
    ) as stream:
        (item,) = stream.get_final_response().output
    with smol.anthropic.messages.stream(
        messages=messages,
        tools=ANTHROPIC_TOOLS,
        tool_choice=choice | {"type": "tool"},
        max_tokens=99,
        **asked,
    ) as stream:
        (block,) = stream.get_final_message().content
    assert json.loads(call.function.arguments) == json.loads(item.arguments) == block.input
    assert fits_weather(block.input)


@pytest.mark.slow
@pytest.mark.parametrize("flag", ["--slots=1", "--slots=4", "--replicas=2"])
def test_two_fires(flag):
    with Served(flag, "--spec=1", model=MODEL, env={"STRATA_NAN_INJECT": "1,60"}) as server:
        refusal = server.post("Hi", tools=CHAT_TOOLS)
        assert refusal.status_code == 400 and "ignores tools" in refusal.text
        long = "Write a long poem about the sea."
        check_the_story_of_two_fires(
            server, "Hi", long, temperature=0, extra_body={"ignore_eos": True}
        )


def turn(server, messages, **fields):
    with server.openai.chat.completions.stream(
        model="any",
        messages=messages,
        tools=CHAT_TOOLS,
        temperature=0,
        stream_options={"include_usage": True},
        **fields,
    ) as stream:
        stream.until_done()
        reply = stream.current_completion_snapshot
    messages.append(reply.choices[0].message)
    return reply


def neighbour(server, done):
    """Asks for a reply that loops, again and again."""
    reports = []
    while not done.is_set():
        body = {"temperature": 0}
        reply = server.message("Give me 60 synonyms for happy.", 120, extra_body=body)
        assert reply.content[0].text and "!!!!" not in reply.content[0].text
        reports.append(reply.strata)
    return reports


@pytest.mark.slow
def test_twenty_turns_with_tools_beside_other_clients_through_fires():
    flags = ["--slots=3", "--loop-break=on", "--loop-break-min=32", "--nan-resume"]
    flags += ["--nan-inject=1,100,200,300"]
    messages, shares, done = [{"role": "system", "content": SYSTEM}], [], threading.Event()
    with Served(*flags, model=MODEL, template="hermes") as server, ThreadPoolExecutor() as pool:
        server.anthropic  # noqa: B018
        others = [pool.submit(neighbour, server, done) for _ in range(2)]
        try:
            for number in range(20):
                messages += user(f"Day {number}: what is the weather in Oslo?")
                choice = {"type": "function", "function": {"name": "weather"}}
                asking = turn(server, messages, tool_choice=choice)
                (call,) = asking.choices[0].message.tool_calls
                assert fits_weather(json.loads(call.function.arguments))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": f"{number} C"})
                answer = turn(server, messages, max_tokens=12)
                assert answer.choices[0].message.content
                for usage in (asking.usage, answer.usage):
                    shares.append(usage.prompt_tokens_details.cached_tokens / usage.prompt_tokens)
        finally:
            done.set()
        reports = [report for other in others for report in other.result()]
        assert server.log.count(FIRE) == 4
    assert any(report["loops_broken"] for report in reports)
    assert (
        sum(share < 0.9 for share in shares) <= 1 + 2 * 4
    )  # a fire costs two cold prompts at most
