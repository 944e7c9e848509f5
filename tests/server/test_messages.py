import json

import anthropic
import pytest

from tests.server.tools import ANTHROPIC_TOOLS, OSLO, TWO_CALLS, WEATHER, ZURICH, fits_weather
from tests.support.puppet import BABBLE, say, stall
from tests.support.served import frames, user


def prompt_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


def test_a_round_trip_through_the_stream_accumulator(server):
    messages = user(say(f"<think>Hm.</think>Checking.{TWO_CALLS}"))
    with server.anthropic.messages.stream(
        model="any", max_tokens=500, messages=messages, tools=ANTHROPIC_TOOLS
    ) as stream:
        first = stream.get_final_message()
    thought, text, *calls = first.content
    assert (thought.thinking, text.text, first.stop_reason) == ("Hm.", "Checking.", "tool_use")
    assert [call.input for call in calls] == [OSLO, ZURICH]
    said = [{"type": "text", "text": say("Cold.")}]
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": said} for call in calls]
    messages += [{"role": "assistant", "content": first.content}, *user(results)]
    second = server.message(messages, tools=ANTHROPIC_TOOLS)
    anthropic.types.Message.model_validate(second.to_dict())
    assert (second.content[0].text, second.stop_reason) == ("Cold.", "end_turn")
    held = prompt_tokens(first) + first.usage.output_tokens - 1
    assert second.usage.cache_read_input_tokens == held
    count = server.anthropic.messages.count_tokens(
        model="any", messages=messages, tools=ANTHROPIC_TOOLS
    )
    assert count.input_tokens == prompt_tokens(second)


def test_system_blocks_make_the_chat_prompt_without_the_billing_header(server):
    texts = ("x-anthropic-billing-header: cch=12345;", "A", "B")
    system = [
        {"type": "text", "text": text, "cache_control": {"type": "ephemeral"}} for text in texts
    ]
    chat = server.chat([{"role": "system", "content": "A\n\nB"}, *user(BABBLE)], max_tokens=16)
    reply = server.message(BABBLE, 16, system=system, metadata={"user_id": "x"})
    assert reply.content[0].text == chat.choices[0].message.content
    assert (reply.stop_reason, reply.strata["cause"]) == ("max_tokens", "max_tokens")


def test_a_stop_sequence_is_named(server):
    reply = server.message(say("one, two; three"), stop_sequences=["three", "; "])
    assert reply.content[0].text == "one, two"
    assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", "; ")


def test_a_last_assistant_message_is_continued(server):
    reply = server.message([*user(say("one two")), {"role": "assistant", "content": "one"}])
    assert reply.content[0].text == " two"


def test_a_cut_call_is_no_tool_use(server):
    reply = server.message(say(TWO_CALLS), 40, tools=ANTHROPIC_TOOLS)
    assert ([block.type for block in reply.content], reply.stop_reason) == (["text"], "max_tokens")


def test_a_forced_call_and_a_schema(server):
    choice = {"type": "tool", "name": "weather"}
    (call,) = server.message(BABBLE, tools=ANTHROPIC_TOOLS, tool_choice=choice).content
    assert fits_weather(call.input)
    reply = server.message(
        BABBLE, output_config={"format": {"type": "json_schema", "schema": WEATHER}}
    )
    assert fits_weather(json.loads(reply.content[0].text))


def test_pings_come_while_a_prompt_is_read(server):
    events = frames(server.post(stall(0.7), "/v1/messages", stream=True))
    assert [event["type"] for event in events[:2]] == ["message_start", "ping"]
    assert (events[-2]["strata"]["cause"], events[-1]["type"]) == ("eos", "message_stop")


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"messages": [{"role": "wizard", "content": "x"}]}, "wizard"),
        ({"tools": ANTHROPIC_TOOLS, "tool_choice": {"type": "tool", "name": "other"}}, "other"),
    ],
)
def test_refusals_have_anthropics_shape(server, fields, named):
    with pytest.raises(anthropic.BadRequestError, match=named) as caught:
        server.message("Hi", extra_body=fields)
    assert caught.value.body["type"] == "error"
    assert caught.value.body["error"]["type"] == "invalid_request_error"


def test_the_model_is_told_that_a_tool_failed(server):
    def count(content, **fields):
        call = {"type": "tool_use", "id": "a", "name": "weather", "input": OSLO}
        result = {"type": "tool_result", "tool_use_id": "a", "content": content, **fields}
        messages = [*user("Hi"), {"role": "assistant", "content": [call]}, *user([result])]
        return server.anthropic.messages.count_tokens(model="any", messages=messages).input_tokens

    assert count("no", is_error=True) == count("Error: no") > count("no", is_error=False)
