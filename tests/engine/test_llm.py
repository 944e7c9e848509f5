"""`LLM` over a scripted model."""

import asyncio
import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from operator import attrgetter

import pydantic
import pytest

from strata import LLM, InputError, ModelError, NonFiniteError, Sampling
from strata.config import Config
from tests.server.tools import CHAT_TOOLS, OSLO, TWO_CALLS, ZURICH, fits_weather, hermes
from tests.support.scripted import TEMPLATE, TOKENIZER, babbles, says, scripted_engine
from tests.support.served import TEMPLATES

ANSWER = "Crème brûlée is a custard. Enjoy it, and do come again."
HI = [{"role": "user", "content": "Hi"}]
HERMES = TEMPLATES / "hermes.jinja"


@pytest.fixture
def open_llm(monkeypatch):
    def start(script=None, template=TEMPLATE, **options):
        own = {name: options[name] for name in options.keys() & Config.declared()}
        engine = scripted_engine(script or says(ANSWER), template=template, **own)
        monkeypatch.setattr("strata.llm.load_engine", lambda options: engine)
        start.model = engine.model
        return LLM(**options)

    return start


def test_streamed_and_plain_replies_are_equal(open_llm):
    llm = open_llm()
    plain, stream = llm.chat(HI), llm.stream("Hi")
    pieces = list(stream)
    assert "".join(pieces) == plain.text == stream.reply.text == ANSWER
    assert "è" in pieces and stream.reply.tokens == plain.tokens
    assert (plain.finish_reason, plain.cause, plain.retries) == ("stop", "eos", 0)
    assert (plain.reused_tokens, stream.reply.reused_tokens) == (0, plain.prompt_tokens - 1)


def test_a_stop_string_is_not_streamed_and_ends_the_request(open_llm):
    reply = open_llm(spec=1).chat(HI, stop=["again", "custard"])
    assert reply.text == "Crème brûlée is a "
    assert (reply.finish_reason, reply.cause) == ("stop", "stop_string")
    assert len(open_llm.model.passes) == len(reply.tokens)


def test_a_last_assistant_message_is_continued(open_llm):
    assert open_llm().chat([*HI, {"role": "assistant", "content": ANSWER[:9]}]).text == ANSWER[9:]


def test_a_model_with_no_template_continues_text(open_llm):
    llm = open_llm(lambda tokens: tokens[-1] + 1, template=None)
    assert llm.chat("abc", max_tokens=3).text == "def"
    with pytest.raises(InputError, match="no chat template"):
        llm.chat(HI)


def test_one_fire_is_unseen_and_two_are_an_error(open_llm):
    reply = open_llm(nan_inject=1).chat(HI)
    assert (reply.text, reply.retries) == (ANSWER, 1)
    llm = open_llm(nan_inject=[1, 2])
    with pytest.raises(NonFiniteError):
        llm.chat(HI)
    assert llm.chat(HI).text == ANSWER


def test_a_stream_that_failed_has_no_reply(open_llm):
    stream = open_llm(nan_inject=[1, 2]).stream(HI)
    for read in list, attrgetter("reply"):
        with pytest.raises(NonFiniteError):
            read(stream)


def test_a_started_reply_ends_as_length_or_is_resumed_once(open_llm):
    def reply(**options):
        sampling = Sampling(temperature=1, presence_penalty=1, seed=3)
        return open_llm(babbles, spec=1, **options).chat(HI, sampling, max_tokens=50)

    whole, cut = reply(), reply(nan_inject=20)
    assert (cut.tokens, cut.finish_reason, cut.cause) == (whole.tokens[:19], "length", "nonfinite")
    resumed = reply(nan_inject=20, nan_resume=True)
    assert (resumed.text, resumed.retries, resumed.cause) == (whole.text, 1, "max_tokens")
    assert reply(nan_inject=[20, 30], nan_resume=True).tokens == whole.tokens[:28]


def test_a_resumed_reply_logs_its_loops_once(open_llm, caplog):
    options = {"spec": 1, "loop_break": "on", "loop_break_min": 16, "nan_resume": True}
    for windows in (None, 30):
        open_llm(lambda tokens: 50, nan_inject=windows, **options).chat(HI, max_tokens=60)
    whole, _fire, resumed = caplog.messages
    assert whole == resumed and whole.startswith("loop break: 1 loops broken")


def test_an_unseeded_reply_tells_its_seed(open_llm):
    llm = open_llm(babbles)
    first = llm.chat(HI, Sampling(temperature=2), max_tokens=20)
    assert llm.chat(HI, Sampling(temperature=2, seed=first.seed), max_tokens=20).text == first.text


def test_a_closed_or_dropped_stream_frees_its_slot(open_llm):
    llm = open_llm(babbles)
    with llm.stream(HI) as stream:
        piece = next(stream)
    assert (stream.reply.text, stream.reply.finish_reason) == (piece, "cancel")
    next(llm.stream(HI))
    llm.chat(HI, max_tokens=5)
    assert len(open_llm.model.passes) < 10


def test_threads_share_slots(open_llm):
    def ask(text):
        return llm.chat(text, max_tokens=100).tokens

    llm = open_llm(babbles, slots=4)
    alone = list(map(ask, "abcdef"))
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(ask, "abcdef")) == alone


def test_streams_that_are_read_in_turn_share_passes(open_llm):
    llm = open_llm(slots=2)
    pairs = list(zip(llm.stream("a"), llm.stream("b"), strict=True))
    assert ["".join(text) for text in zip(*pairs, strict=True)] == [ANSWER] * 2
    assert max(map(len, open_llm.model.passes)) == 2


def test_ctrl_c_in_the_middle_of_a_pass_leaves_the_model_usable(open_llm):
    def script(tokens):
        if len(open_llm.model.passes) == 5:
            signal.raise_signal(signal.SIGINT)
        return says(ANSWER)(tokens)

    llm = open_llm(script, spec=1)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            llm.chat(HI)
    finally:
        signal.signal(signal.SIGINT, before)
    assert llm.chat(HI).text == ANSWER


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"content": "Hi"}]}, "role"),
        ({"messages": "x" * 5000}, "context"),
        ({"sampling": {"temperature": 1}}, "Sampling"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"stop": [1]}, "stop"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "text"),
        ({"messages": [{"role": "assistant", "tool_calls": ["f"]}]}, "tool call"),
        ({"tools": CHAT_TOOLS}, "ignores tools"),
        ({"tools": CHAT_TOOLS[0]}, "must be a list"),
        ({"tools": ["weather"]}, r"tools\[0\]"),
        ({"tools": [lambda city: 0]}, "docstring"),
        ({"tools": [partial(int, base=2)]}, "no name"),
        ({"tool_choice": "weather"}, "no such tool"),
        ({"schema": int}, "schema"),
        ({"logprobs": 21}, "logprobs"),
        ({"chat_template_kwargs": {"messages": []}}, "messages"),
    ],
)
def test_bad_arguments_are_refused_before_the_stream_is_read(arguments, named, open_llm):
    with pytest.raises(InputError, match=named):
        open_llm().stream(**{"messages": HI} | arguments)


def test_a_closed_llm_says_so(open_llm):
    with open_llm() as llm:
        llm.chat(HI)
    with pytest.raises(ModelError, match="closed"):
        llm.chat(HI)


def test_a_loaded_model_is_refused_with_advice():
    class Loaded:
        save_pretrained = None

    with pytest.raises(InputError, match=r"not a Loaded.*save_pretrained"):
        LLM(Loaded())


def test_a_sampling_field_as_a_keyword_is_refused_with_advice(open_llm):
    with pytest.raises(TypeError, match=r"Sampling\(temperature="):
        open_llm().chat(HI, temperature=0)


def test_a_reply_with_reasoning_and_calls_can_be_sent_back(open_llm):
    written = f"<think>Hm.</think>Looking.{TWO_CALLS}"
    llm = open_llm(says(written), chat_template=HERMES)
    first = llm.chat(HI, tools=CHAT_TOOLS)
    assert (first.text, first.reasoning, first.content) == (written, "Hm.", "Looking.")
    assert [(call.name, call.arguments) for call in first.tool_calls] == [
        ("weather", OSLO),
        ("weather", ZURICH),
    ]
    results = [{"role": "tool", "content": "Cold.", "tool_call_id": c.id} for c in first.tool_calls]
    second = llm.chat([*HI, first.message, *results], tools=CHAT_TOOLS, tool_choice="auto")
    assert second.reused_tokens == first.prompt_tokens + len(first.tokens) - 1
    assert llm.chat(HI, tools=CHAT_TOOLS, tool_choice="none").tool_calls == []


def test_a_named_tool_a_function_and_a_schema_are_enforced(open_llm):
    class Answer(pydantic.BaseModel):
        sure: bool

    def switch(on: bool):
        """Works the light.

        Args:
            on: Whether it is to shine.
        """

    llm = open_llm(babbles, chat_template=HERMES)
    tools = [*CHAT_TOOLS, switch]
    [call] = llm.chat(HI, tools=tools, tool_choice="weather").tool_calls
    assert fits_weather(call.arguments)
    llm = open_llm(says(hermes({"on": True}, "switch")), chat_template=HERMES)
    [call] = llm.chat(HI, tools=tools, tool_choice="required").tool_calls
    assert (call.name, call.arguments) == ("switch", {"on": True})
    assert "Whether it is to shine." in TOKENIZER.decode(
        token for [part] in open_llm.model.passes for token in part.tokens
    )
    llm = open_llm(says('{"sure": true}'))
    assert Answer.model_validate_json(llm.chat(HI, schema=Answer).content).sure
    assert json.loads(llm.chat(HI, schema={"enum": [7]}).content) == 7


@pytest.mark.parametrize(
    ("stop", "text", "content"),
    [
        ("b", "<think>\nab\n</think>\n\na", "a"),
        ("ab", "<think>\nab\n</think>\n\n", ""),
        ("\n", "<think>\nab\n</think>\n\nab", "ab"),
        ("cd!", "<think>\nab\n</think>\n\nab\ncd", "ab\ncd"),
    ],
)
def test_text_ends_where_a_stop_string_ends_the_answer(open_llm, stop, text, content):
    stream = open_llm(says("<think>\nab\n</think>\n\nab\ncd")).stream(HI, stop=stop)
    assert "".join(stream) == stream.reply.text == text
    assert (stream.reply.reasoning, stream.reply.content) == ("ab", content)


def test_logprobs(open_llm):
    llm = open_llm(says("ab"))
    first, second = llm.chat(HI, logprobs=2).logprobs
    assert ([top.text for top in first.top], second.text) == (["a", "b"], "b")
    assert first.top[1].logprob == pytest.approx(-20, abs=1e-3)
    assert [each.top for each in llm.chat(HI, logprobs=True).logprobs] == [[], []]


def test_a_calls_switches_win_over_the_defaults(open_llm):
    llm = open_llm(template="{{ a }}{{ b }}" + TEMPLATE, chat_template_kwargs={"a": 1, "b": 2})
    llm.chat(HI, chat_template_kwargs={"b": 3})
    assert TOKENIZER.decode(open_llm.model.passes[0][0].tokens).startswith("13user")


def test_a_completion_goes_through_no_template(open_llm):
    llm = open_llm(lambda tokens: tokens[-1] + 1)
    assert llm.complete("abc", stop="f").text == "de"
    assert llm.complete(TOKENIZER.encode("abc"), max_tokens=2).content == "de"
    for neither in HI, b"abc":
        with pytest.raises(InputError, match="token ids"):
            llm.complete(neither)


def test_a_batch_shares_passes_and_is_checked_first(open_llm):
    llm = open_llm(babbles, slots=3)
    with pytest.raises(InputError, match=r"conversations\[1\]"):
        llm.batch(["a", []])
    assert open_llm.model.passes == []
    together = [reply.tokens for reply in llm.batch(list("abcde"), max_tokens=200)]
    assert max(map(len, open_llm.model.passes)) == 3
    assert together == [llm.chat(text, max_tokens=200).tokens for text in "abcde"]


def test_async_replies_leave_the_loop_free_and_a_cancelled_one_frees_its_slot(open_llm):
    entered, allowed = threading.Event(), threading.Event()

    def script(tokens):
        entered.set()
        assert allowed.wait(60)
        return babbles(tokens)

    async def main():
        endless = asyncio.create_task(llm.achat("a"))
        await asyncio.to_thread(entered.wait)  # the loop runs while a pass does
        endless.cancel()
        await asyncio.wait([endless])
        allowed.set()
        reply = await llm.achat("b", max_tokens=9)
        assert "".join([piece async for piece in llm.stream("b", max_tokens=9)]) == reply.text

    llm = open_llm(script)
    asyncio.run(main())
    assert 18 <= len(open_llm.model.passes) < 30


def test_a_thinking_budget_of_the_llm_and_of_a_call(open_llm):
    llm = open_llm(says("<think>abcdefgh</think>Yes."), thinking_budget=3)
    replies = [llm.chat(HI, thinking_budget=budget) for budget in (None, 5, -1)]
    assert [reply.reasoning for reply in replies] == ["abc", "abcde", "abcdefgh"]
    assert all(reply.content.endswith("Yes.") for reply in replies)
