"""The routes that need only the tokenizer."""

import pytest

from tests.server.tools import CHAT_TOOLS
from tests.support.served import user


def ask(server, route, **body):
    return server.http.post(route, json=body).json()


def test_the_three_routes_agree_with_each_other_and_with_a_chat(server):
    fields = {"messages": user("Héllo"), "tools": CHAT_TOOLS}
    prompt = ask(server, "/apply-template", **fields)["prompt"]
    assert prompt.endswith("<|im_start|>user\nHéllo<|im_end|>\n<|im_start|>assistant\n")
    tokens = ask(server, "/tokenize", content=prompt)["tokens"]
    assert len(tokens) == server.chat(**fields).usage.prompt_tokens
    assert ask(server, "/detokenize", tokens=tokens) == {"content": prompt}


def test_the_options_of_tokenize(server):
    assert ask(server, "/tokenize", content="") == {"tokens": []}
    assert ask(server, "/tokenize", content=["<|im_end|>", 5])["tokens"] == [2, 5]
    assert len(ask(server, "/tokenize", content="<|im_end|>", parse_special=False)["tokens"]) == 10
    pieces = ask(server, "/tokenize", content="aé", with_pieces=True)["tokens"]
    assert [each["piece"] for each in pieces] == ["a", [0xC3], [0xA9]]
    assert pieces[0]["id"] == ask(server, "/tokenize", content="a")["tokens"][0]


@pytest.mark.parametrize(
    ("route", "body", "named"),
    [
        ("/tokenize", {"content": 5}, "content"),
        ("/tokenize", {"content": [10**6]}, "vocabulary"),
        ("/tokenize", {"prompt": "Hi"}, "content"),
        ("/detokenize", {"ids": [1]}, "tokens"),
        ("/detokenize", {"tokens": [-1]}, "tokens.0"),
        ("/detokenize", {"tokens": [10**6]}, "vocabulary"),
        ("/apply-template", {}, "messages"),
    ],
)
def test_bad_input_is_named(server, route, body, named):
    assert named in ask(server, route, **body)["error"]["message"]
