"""The new flags and variables."""

import json

import pytest

from strata import LLM, InputError, StrataError

DECODING = "--cpu-moe --cpu-moe=2 --kv-dtype=int8 --kv-dtype=q8_0 --kv-dtype=q4_0"
ENGINE = f"""{DECODING} --runner=llama.cpp --kv-cache-mib=1 --memory-share=0.5 --cache-dir=folder
    --cache-dir-mib=1 --mtp=off --mtp --loop-break=agent --loop-break-hold=0"""
CHAT = """--chat-template=file --chat-template-kwargs={} --thinking-budget=1 --tool-format=hermes
    --strict-tools --no-strict-tools"""
FLAGS = {
    "run": f"{ENGINE} {CHAT}",
    "engine": ENGINE,
    "serve": f"{ENGINE} {CHAT} --stream-arguments --no-stream-arguments",
    "launch": "--url=http://127.0.0.1:1 --api-key=key --print",
    "check": "--operators --no-operators",
    "bench": f"{DECODING} --depth=8",
}


@pytest.mark.parametrize("name", FLAGS)
def test_every_flag_parses(name, command):
    words = [word for flag in FLAGS[name].split() for word in flag.split("=")]
    assert "usage" in command(name, *words, "--help").out.lower()
    command(name, "--no-such-flag", "--help", status=2)  # or the first would show nothing


def test_run_with_its_flags(command, tiny_model, stored):
    words = """--context 128 --logit-bias 97:50 --max-tokens 16 --json --kv-dtype q8_0 --mtp off
        --chat-template-kwargs {"ponder":true} --thinking-budget 2 --loop-break agent"""
    files = ["--model", tiny_model, "--chat-template", stored / "chat.jinja"]
    reply = json.loads(command("run", "Hi", *files, *words.split()).out)
    expected = {"reasoning": "aa", "tool_calls": [], "logprobs": [], "repairs": []}
    assert {key: reply[key] for key in expected} == expected and reply["content"][:1] == "a"


@pytest.mark.parametrize(
    "variable", ["STRATA_RUNNER", "STRATA_CPU_MOE", "STRATA_MTP", "STRATA_LOOP_BREAK_HOLD"]
)
def test_each_variable_is_read(variable, tiny_model, monkeypatch):
    monkeypatch.setenv(variable, "nonsense")
    with pytest.raises(InputError, match=variable):
        LLM(tiny_model)


@pytest.mark.parametrize(
    "keywords",
    [
        {"runner": "pytorch"},
        {"runner": "llama.cpp"},
        {"cpu_moe": "all"},
        {"cpu_moe": 2},
        {"kv_dtype": "q4_0"},
    ],
    ids=str,
)
def test_the_keywords_for_gguf_are_known(keywords, tmp_path):
    with pytest.raises(StrataError, match=r"absent\.gguf"):
        LLM(tmp_path / "absent.gguf", **keywords)
