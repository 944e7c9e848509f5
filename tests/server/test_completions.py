import openai
import pytest

from tests.support.puppet import repeat, say
from tests.support.scripted import TOKENIZER

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # as the client calls it


def complete(server, prompt, **fields):
    return server.openai.completions.create(model="any", prompt=prompt, **fields)


def test_text_and_ids_and_lists_of_them(server):
    texts = [say(" one") + "\n", say("<think>two") + "\n"]
    for prompts in (texts, [TOKENIZER.encode(text) for text in texts]):
        assert complete(server, prompts[0]).choices[0].text == " one"
        reply = complete(server, prompts, n=2)
        assert [each.text for each in reply.choices] == [" one"] * 2 + ["<think>two"] * 2
        assert reply.usage.prompt_tokens == len("".join(texts))


def test_the_default_length_echo_and_streaming(server):
    prompt = repeat("ab") + "\n"
    chunks = list(complete(server, prompt, echo=True, stream=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == prompt + "ab" * 8
    assert (chunks[-1].choices[0].finish_reason, chunks[-1].strata["cause"]) == (
        "length",
        "max_tokens",
    )
    assert complete(server, prompt, echo=True, max_tokens=0).choices[0].text == prompt


def test_logprobs(server):
    scores = complete(server, say("ab") + "\n", logprobs=2).choices[0].logprobs
    assert (scores.tokens, scores.text_offset) == (["a", "b"], [0, 1])
    assert [list(top) for top in scores.top_logprobs] == [["a", "b"], ["b", "c"]]


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"suffix": "x"}, "suffix"),
        ({"best_of": 3}, "best_of"),
        ({"echo": True, "logprobs": 1}, "echo with logprobs"),
        ({"prompt": []}, "empty"),
        ({"prompt": [10**6]}, "token id"),
        ({"prompt": ["a"] * 129}, "at most 128"),
    ],
)
def test_refusals(server, fields, named):
    with pytest.raises(openai.BadRequestError, match=named):
        complete(server, **{"prompt": "x"} | fields)
