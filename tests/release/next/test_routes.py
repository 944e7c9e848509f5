"""The new routes and fields of one `strata serve`, and `strata launch` against it."""

import json
import os
import socket
import subprocess
import sys
from contextlib import suppress

import httpx
import pytest

from tests.release.c7d89de.test_routes import (
    CHAT,
    FUNCTION,
    HELLO,
    KEY,
    MESSAGES,
    RESPONSES,
    SCHEMA,
    TERSE,
    events,
    post,
    prompt_tokens,
    text_of,
    wait_until_healthy,
)

CONTEXT = 2048
TOOLS = [{"type": "function", "function": FUNCTION}]


@pytest.fixture(scope="module")
def server(tiny_model, stored):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = f"--device cpu --context {CONTEXT} --port {port} --stream-arguments --drain-timeout 1"
    words = [sys.executable, "-m", "strata", "serve", "--model", tiny_model, *flags.split()]
    words += ["--chat-template", str(stored / "chat.jinja")]
    process = subprocess.Popen(words, env=os.environ | {"STRATA_API_KEY": KEY})
    client = httpx.Client(
        base_url=f"http://127.0.0.1:{port}",
        headers={"Authorization": f"Bearer {KEY}"},
        timeout=300,
        trust_env=False,
    )
    try:
        wait_until_healthy(client, process)
        yield client
    finally:
        client.close()
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(30)
        process.kill()
        process.wait()


def test_the_page_needs_no_key(server):
    page = server.get("/", headers={"Authorization": ""})
    assert page.status_code == 200 and page.headers["content-type"].startswith("text/html")


def test_health_gives_each_replicas_state(server):
    assert {"status": "ok", "replicas": ["ready"]}.items() <= server.get("/health").json().items()


def test_the_tokenizers_routes(server):
    def ask(route, **fields):
        return server.post(route, json=fields).json()

    assert ask("/tokenize", content=["a<|im_end|>", 98], add_special=True)["tokens"] == [
        97,
        257,
        98,
    ]
    assert ask("/tokenize", content="<|im_end|>", parse_special=False)["tokens"] == [*b"<|im_end|>"]
    assert ask("/tokenize", content="a", with_pieces=True)["tokens"] == [{"id": 97, "piece": "a"}]
    assert ask("/detokenize", tokens=[97, 257])["content"] == "a<|im_end|>"
    prompt = "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
    assert ask("/apply-template", messages=HELLO)["prompt"] == prompt
    assert ask("/v1/messages/count_tokens", messages=HELLO)["input_tokens"] == 24


@pytest.mark.parametrize(
    "fields",
    [
        {"grammar": 'root ::= "7"'},
        {"grammar": 'start: "7"'},
        {"json_schema": {"const": 7}},
        {"guided_json": {"const": 7}},
        {"guided_regex": "7"},
        {"guided_choice": ["7"]},
        {"guided_grammar": 'root ::= "7"'},
        {"structured_outputs": {"json": {"const": 7}}},
        {"structured_outputs": {"regex": "7"}},
        {"structured_outputs": {"choice": ["7"]}},
        {"structured_outputs": {"grammar": 'root ::= "7"'}},
    ],
    ids=str,
)
def test_other_servers_ways_to_shape_an_answer(server, fields):
    assert text_of(CHAT, post(server, CHAT, 8, **TERSE, **fields)) == "7"


@pytest.mark.parametrize(
    "fields",
    [
        {"thinking_budget": 2},
        {"thinking_budget_tokens": 2},
        {"reasoning_budget_tokens": 2},
        {"thinking_token_budget": 2},
        {"thinking": {"type": "enabled", "budget_tokens": 2}},
        {"reasoning": {"max_tokens": 2}},
    ],
    ids=str,
)
def test_thinking_budgets(server, fields):
    answer = post(server, CHAT, 16, chat_template_kwargs={"ponder": True}, **fields)
    message = answer["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"][:1]) == ("aa", "a")


@pytest.mark.parametrize("route", [RESPONSES, MESSAGES])
def test_switches_reach_the_template(server, route):
    noted = post(server, route, chat_template_kwargs={"note": "12345"})
    assert prompt_tokens(noted) == prompt_tokens(post(server, route)) + 5


def test_an_image_is_left_out_and_named(server):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    [repair] = post(server, CHAT, messages=[{"role": "user", "content": [image]}])["strata"][
        "repairs"
    ]
    assert "image" in repair


def test_truncation(server):
    turns = [{"role": role, "content": "x" * 200} for role in ["assistant", "user"] * 10]
    answer = post(server, RESPONSES, input=[*HELLO, *turns], truncation="auto")
    assert CONTEXT // 2 < prompt_tokens(answer) < CONTEXT


def test_arguments_are_streamed(server):
    chunks = events(server, CHAT, **TERSE, max_tokens=128, tools=TOOLS, tool_choice="required")
    calls = [
        call for chunk in chunks for call in chunk["choices"][0]["delta"].get("tool_calls", ())
    ]
    pieces = [piece for call in calls if (piece := call["function"].get("arguments"))]
    assert len(pieces) > 1 and json.loads("".join(pieces)) == {"x": 7}


def test_a_namespace_and_a_custom_tool(server):
    def call_of(tool):
        fields = TERSE | {"tools": [tool, {"type": "web_search"}], "tool_choice": "required"}
        fields["logit_bias"] = TERSE["logit_bias"] | {str(ord('"')): 20}
        return post(server, RESPONSES, 128, **fields)["output"][0]

    member = {"type": "function", "name": "f", "parameters": SCHEMA}
    call = call_of({"type": "namespace", "name": "box", "tools": [member]})
    assert (call["type"], call["namespace"], call["name"]) == ("function_call", "box", "f")
    call = call_of({"type": "custom", "name": "f"})
    assert (call["type"], call["name"], call["input"]) == ("custom_tool_call", "f", "")


def test_a_deferred_tool_stays_out_of_the_prompt(server):
    search, other = (
        {"name": "search", "input_schema": SCHEMA},
        {"name": "f", "input_schema": SCHEMA},
    )
    deferred = post(server, MESSAGES, tools=[search, other | {"defer_loading": True}])
    assert prompt_tokens(deferred) == prompt_tokens(post(server, MESSAGES, tools=[search]))


def test_a_loop_across_turns(server):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"x": 7}'}}
    turn = [{"role": "assistant", "tool_calls": [call]}]
    turn += [{"role": "tool", "tool_call_id": "1", "content": "8"}]
    for level, loops in ("strong", 0), ("agent", 1):
        answer = post(server, CHAT, messages=HELLO + turn * 3, tools=TOOLS, loop_break=level)
        assert answer["strata"]["loops_broken"] == loops


@pytest.mark.parametrize("agent", ["codex", "claude", "opencode", "qwen", "pi", "aider"])
def test_launch_prints_each_agents_command(server, agent, command, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("STRATA_URL", str(server.base_url))
    script = command("launch", agent, "--api-key", KEY, "--print", "--", "--its-own").out
    assert agent in script and "--its-own" in script and "STRATA_API_KEY" in script
    assert KEY not in script
