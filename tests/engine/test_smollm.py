"""A real model, in float32 on the CPU."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from strata import LLM, LoopBreaker, ModelError, Sampling

SMALL, LARGE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
GREEDY = Sampling(temperature=0)
SENTENCE = "I will not talk in class."
ECHO = "Repeat this exactly: The quick brown fox jumps over the lazy dog near the river bank."


def chat(messages, max_tokens, model=SMALL, sampling=GREEDY, **options):
    with LLM(model, device="cpu", dtype="float32", context=1024, progress=False, **options) as llm:
        return llm.chat(messages, sampling, max_tokens=max_tokens)


def generate(text, max_tokens):
    model = AutoModelForCausalLM.from_pretrained(SMALL, dtype=torch.float32)
    prompt = AutoTokenizer.from_pretrained(SMALL).apply_chat_template(
        [{"role": "user", "content": text}], add_generation_prompt=True, return_tensors="pt"
    )
    ids = model.generate(**prompt, max_new_tokens=max_tokens, do_sample=False)
    return ids[0, prompt["input_ids"].shape[1] :].tolist()


def first_ban(tokens):
    """Where the exact rule first bans a token of this reply."""
    breaker = LoopBreaker()
    for position, token in enumerate(tokens):
        if breaker.ban is not None:
            return position
        breaker.push(token)
    return None


def test_a_greedy_reply_equals_that_of_generate():
    assert chat(ECHO, 20).tokens == generate(ECHO, 20)


@pytest.mark.slow
@pytest.mark.parametrize(
    "text", [ECHO, "Why is the sky blue?", "Write a Python class for a stack."]
)
def test_longer_greedy_replies_equal_those_of_generate_with_and_without_drafts(text):
    assert chat(text, 64, spec=1).tokens == chat(text, 64, spec=8).tokens == generate(text, 64)


@pytest.mark.slow
@pytest.mark.parametrize(
    "messages",
    [
        "Write a long poem about the sea.",
        [
            {"role": "user", "content": f'Write "{SENTENCE}" 60 times.'},
            {"role": "assistant", "content": f"{SENTENCE}\n" * 4 + SENTENCE},
        ],
    ],
    ids=["poem", "sentence"],
)
def test_the_breaker_leaves_a_copy_that_the_model_stays_in(messages):
    off, on = (chat(messages, 380, spec=8, loop_break=level) for level in ("off", "on"))
    ban = first_ban(off.tokens)
    period = next(p for p in range(1, 99) if off.tokens[-200:] == off.tokens[-200 - p : -p])
    assert on.loops_broken and on.tokens[:ban] == off.tokens[:ban]
    assert on.tokens[ban] != off.tokens[ban] == off.tokens[ban - period]
    assert on.cause == "eos" or on.tokens[-24:] != on.tokens[-24 - period : -period]


@pytest.mark.slow
def test_guard_breaker_retry_and_resume_leave_a_reply_as_it_was():
    def reply(**options):
        sampling = Sampling(temperature=0.7, top_p=0.95, seed=1)
        return chat("Why is the sky blue?", 40, sampling=sampling, **options)

    whole = reply().text
    assert reply(nan_guard=False).text == reply(loop_break="on").text == whole
    assert reply(nan_inject=1).text == reply(nan_inject=20, nan_resume=True).text == whole
    cut = reply(nan_inject=20)
    assert cut.finish_reason == "length" and whole.startswith(cut.text) and cut.text != whole


@pytest.mark.slow
@pytest.mark.parametrize("verify", ["match", "probability"])
def test_the_small_model_drafts_for_the_large_one(verify):
    text = "Why is the sky blue?"
    drafted = chat(text, 24, LARGE, draft_model=SMALL, verify=verify)
    assert drafted.tokens == chat(text, 24, LARGE, spec=1).tokens


def test_a_folder_that_is_not_there_gets_a_clear_error(tmp_path):
    with pytest.raises(ModelError, match="missing"):
        LLM(tmp_path / "missing")
