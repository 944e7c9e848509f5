"""No body that the server's own schema suggests, fitting or not, gets a 500."""

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode

from tests.server.tools import ANTHROPIC_TOOLS, CHAT_TOOLS, RESPONSES_TOOLS, WEATHER
from tests.support.served import user

FORM = {"type": "json_schema", "schema": WEATHER}
CALL = {"id": "1", "function": {"name": "weather", "arguments": "{}"}}
USE = {"type": "tool_use", "id": "1", "name": "weather", "input": {}}
RESULT = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "a"}]}
ITEM = {"type": "function_call", "call_id": "1", "name": "weather", "arguments": "{}"}
BODIES = {
    "/v1/chat/completions": {
        "messages": [
            *user([{"type": "text", "text": "a"}]),
            {"role": "assistant", "tool_calls": [CALL]},
        ],
        "tools": CHAT_TOOLS,
        "tool_choice": {"type": "function", "function": {"name": "weather"}},
        "chat_template_kwargs": {"enable_thinking": True},
        "logit_bias": {"9": 1},
        "max_tokens": 1,
    },
    "/v1/completions": {
        "prompt": [[9]],
        "response_format": FORM,
        "stop": ["a"],
        "echo": True,
        "seed": 1,
    },
    "/v1/responses": {
        "input": [*user("a"), ITEM, {"type": "reasoning", "content": [{"text": "a"}]}],
        "tools": RESPONSES_TOOLS,
        "text": {"format": FORM},
        "max_output_tokens": 1,
    },
    "/v1/messages": {
        "messages": [{"role": "assistant", "content": [USE]}, *user([RESULT])],
        "tools": ANTHROPIC_TOOLS,
        "tool_choice": {"type": "any"},
        "max_tokens": 1,
    },
}
BODIES["/v1/messages/count_tokens"] = BODIES["/v1/messages"]
ODD_VALUES = [None, True, -1, 10**40, "", "\x00\x7f\n", [], [[]], {}, {"": {}}]
SIZES = [4, pytest.param(150, marks=pytest.mark.slow)]


def answer(server, path, **body):
    response = server.http.post(path, **body)
    is_too_large = len(response.request.content) > 2**20  # the fixture's --max-body-mib
    assert response.status_code in ((413,) if is_too_large else (200, 400)), response.text
    assert "server_error" not in response.text


@pytest.mark.parametrize("examples", SIZES)
@pytest.mark.parametrize("path", BODIES)
def test_schemathesis(server, path, examples):
    operation = schemathesis.openapi.from_dict(server.http.get("/openapi.json").json())[path][
        "POST"
    ]

    @settings(
        derandomize=True,
        max_examples=examples,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(st.one_of([operation.as_strategy(generation_mode=mode) for mode in GenerationMode]))
    def check(case):
        if isinstance(case.body, dict) and isinstance(case.body.get("max_tokens"), int | None):
            case.body["max_tokens"] = min(case.body.get("max_tokens") or 0, 2)  # to end soon
        if isinstance(case.body, dict | list | str | int | float | None):
            answer(server, path, json=case.body)
        else:
            answer(server, path, content=case.body if isinstance(case.body, bytes) else b"")

    check()


def mutants(value):
    """With each part in turn replaced by an odd value. Random bodies seldom get this deep."""
    yield from ODD_VALUES
    if isinstance(value, dict):
        yield from (value | {key: each} for key in value for each in mutants(value[key]))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from ([*value[:index], each, *value[index + 1 :]] for each in mutants(item))


@pytest.mark.parametrize("stride", [7, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("path", BODIES)
def test_good_bodies_with_one_odd_part(server, path, stride):
    assert server.http.post(path, json=BODIES[path]).status_code == 200
    for body in list(mutants(BODIES[path]))[::stride]:
        answer(server, path, json=body)
