import pytest

from strata import InputError
from strata.config import ChatConfig, Config, ServerConfig


@pytest.mark.parametrize(
    ("on", "off"), [("1", "0"), ("TRUE", "False"), ("On", "oFF"), ("yes", "NO")]
)
def test_switches_take_each_spelling(on, off, monkeypatch):
    monkeypatch.setenv("STRATA_NAN_RESUME", on)
    monkeypatch.setenv("STRATA_NAN_GUARD", off)
    monkeypatch.setenv("STRATA_LOOP_BREAK", on)
    assert Config.resolve() == Config(nan_resume=True, nan_guard=False, loop_break="on")


def test_a_keyword_wins_over_its_variable(monkeypatch):
    monkeypatch.setenv("STRATA_SPEC", "8")
    monkeypatch.setenv("STRATA_NAN_INJECT", "1, 60")
    assert Config.resolve() == Config(spec=8, nan_inject=frozenset({1, 60}))
    assert Config.resolve(spec=1, nan_inject="none") == Config(spec=1)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("NAN_GUARD", "maybe"),
        ("NAN_INJECT", "0"),
        ("NAN_INJECT", "1,x"),
        ("LOOP_BREAK", "2"),
        ("LOOP_BREAK_BIAS", "nan"),
        ("LOOP_BREAK_MIN", "1.5"),
        ("REPEAT_STOP_TOKENS", "-1"),
        ("SPEC", "9"),
    ],
)
def test_a_bad_value_names_its_setting(name, value, monkeypatch):
    monkeypatch.setenv(f"STRATA_{name}", value)
    with pytest.raises(InputError, match=f"STRATA_{name}"):
        Config.resolve()


@pytest.mark.parametrize(
    ("keywords", "named"),
    [
        ({"slot": 2}, "unknown option slot"),
        ({"slots": 0}, "slots"),
        ({"capture": "no"}, "capture"),
        ({"conversation_cache_mib": -1}, "conversation_cache_mib"),
        ({"verify": "greedy"}, "match or probability"),
        ({"verify": "probability"}, "--draft-model"),
        ({"pipeline_windows": True}, "--layer-split"),
    ],
)
def test_a_bad_option_is_named(keywords, named):
    with pytest.raises(InputError, match=named):
        Config.resolve(**keywords)


def test_an_empty_api_key_is_refused_and_any_other_empty_variable_is_unset(monkeypatch):
    monkeypatch.setenv("STRATA_SPEC", "")
    monkeypatch.setenv("STRATA_API_KEY", "")
    assert Config.resolve() == Config()
    with pytest.raises(InputError, match="STRATA_API_KEY"):
        ServerConfig.resolve()


@pytest.mark.parametrize("given", ["{'a': 1}", "[]", "null", 3])
def test_template_switches_must_be_a_json_object(given):
    assert ChatConfig.resolve(chat_template_kwargs='{"a": 1}').chat_template_kwargs == {"a": 1}
    with pytest.raises(InputError, match="--chat-template-kwargs"):
        ChatConfig.resolve(chat_template_kwargs=given)


def test_a_dtype_and_devices_as_pytorch_users_give_them():
    torch = pytest.importorskip("torch")
    options = Config.resolve(dtype=torch.float16, layer_split=[torch.device("cuda:0"), "cpu"])
    assert (options.dtype, options.layer_split) == ("float16", "cuda:0,cpu")
    assert Config.resolve(dtype=" BFloat16").dtype == "bfloat16"
    with pytest.raises(InputError, match="dtype must be"):
        Config.resolve(dtype=torch.int8)
