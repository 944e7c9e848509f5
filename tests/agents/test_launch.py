"""`strata launch` against a real server, with stand-ins for the agents that report their start."""

import json
import os
import socket
import subprocess
import sys
import threading
import tomllib
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pytest

from strata.cli.app import main
from strata.tools.launch.agents import AGENTS
from strata.tools.launch.server import Server, find_server
from tests.support.served import ROOT, Served

KEY = "s3cret '$(x)\" key"
AWKWARD = ["two words", "it's $HOME `id`", "", "--nan-guard", "--print", "--", "-h", "é\n"]
STAND_IN = f"""#!{sys.executable} -IS
import json, os, sys
json.dump({{"arguments": sys.argv[1:], "variables": dict(os.environ)}}, sys.stdout)
sys.exit(7)
"""
posix = pytest.mark.skipif(sys.platform == "win32", reason="the stand-ins are scripts")


@pytest.fixture(scope="module")
def served():
    flags = ["--model=maker/Big {file:x} $A-GGUF:Q4_K", "--context=100000", f"--api-key={KEY}"]
    with Served(*flags) as served:
        yield served


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch, served):
    (tmp_path / "bin").mkdir()
    for agent in AGENTS:
        (tmp_path / "bin" / agent).write_text(STAND_IN)
        (tmp_path / "bin" / agent).chmod(0o755)
    (home := tmp_path / "it's a home").mkdir()
    for name in [name for name in os.environ if name.lower().endswith(("_proxy", "cache_home"))]:
        monkeypatch.delenv(name)
    given = {"HOME": home, "PATH": tmp_path / "bin", "STRATA_URL": served.url}
    for name, value in (given | {"STRATA_API_KEY": KEY}).items():
        monkeypatch.setenv(name, str(value))
    return home


@pytest.fixture
def launch(capsys):
    def run(*arguments, status=0):
        with pytest.raises(SystemExit) as ended:
            main(["launch", *arguments])
        output = capsys.readouterr()
        assert ended.value.code == status, output.err
        return output

    return run


def started(*command):
    ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert ended.returncode == 7, ended.stderr
    return json.loads(ended.stdout)


@posix
@pytest.mark.parametrize("agent", AGENTS)
def test_the_agent_starts_as_printed(agent, launch, served, home):
    real = started(sys.executable, "-m", "strata", "launch", agent, "--", *AWKWARD)
    script = launch(agent, "--print", "--", *AWKWARD).out
    printed = started("/bin/sh", "-c", script)
    assert printed["arguments"] == real["arguments"]
    assert real["arguments"][-len(AWKWARD) :] == AWKWARD
    added = dict(real["variables"].items() - os.environ.items())
    assert added.items() <= printed["variables"].items()

    files = [path for path in home.rglob("*") if path.is_file()]
    assert all("strata" in path.relative_to(home).parts for path in files)
    shown = script + "".join(path.read_text() for path in files)
    assert served.url in shown and "Big-file-x-A-GGUF-Q4_K" in shown
    assert ("75000" if agent == "aider" else "100000") in shown
    assert "s3cret" not in shown + str(real["arguments"])


@posix
@pytest.mark.parametrize(
    ("agent", "variable"),
    [("codex", "STRATA_API_KEY"), ("qwen", "OPENAI_API_KEY"), ("aider", "AIDER_OPENAI_API_KEY")],
)
def test_a_key_given_as_a_flag_reaches_the_agent(agent, variable, monkeypatch):
    monkeypatch.setenv("STRATA_API_KEY", "stale")
    monkeypatch.setenv(variable, "stale")
    real = started(sys.executable, "-m", "strata", "launch", agent, f"--api-key={KEY}")
    assert real["variables"][variable] == KEY


def test_codex_gets_toml_and_compacts_with_room_for_a_reply():
    setup = AGENTS["codex"].setup(Server("http://[::1]:1", "7", 40_000))
    settings = tomllib.loads("\n".join(setup.arguments[1::2]))
    assert (settings["model"], settings["model_auto_compact_token_limit"]) == ("7", 30_000)
    assert settings["model_providers"]["strata"]["base_url"] == "http://[::1]:1/v1"


@pytest.mark.parametrize(("context", "told"), [(32768, 32768), (40960, 33000), (65536, 65536)])
def test_qwen_is_not_told_a_size_at_which_it_would_always_compact(context, told):
    setup = AGENTS["qwen"].setup(Server("http://localhost", "m", context))
    settings = json.loads(setup.variables["QWEN_CODE_SYSTEM_DEFAULTS_PATH"].text)
    assert settings["model"]["generationConfig"]["contextWindowSize"] == told


@pytest.mark.parametrize("form", ["{}/", "{}/v1", "{}/v1/", " {}\r\n"])
def test_an_address_as_people_paste_it(served, form):
    for url in (served.url, served.url.removeprefix("http://")):
        assert find_server(form.format(url), KEY).url == served.url


@pytest.mark.parametrize(
    "url", ["ftp://localhost", "http://", "localhost:99999", "me:hush@localhost", "a b", "[:]"]
)
def test_a_bad_address(launch, url):
    error = launch("pi", "--print", f"--url={url}", status=2).err
    assert "--url" in error and "hush" not in error


@pytest.mark.parametrize("flag", [["--settings", "{}"], ["--settings={}"]])
def test_settings_that_would_send_claude_elsewhere_are_refused(launch, flag):
    assert "settings.local.json" in launch("claude", "--print", "--", *flag, status=2).err
    assert launch("claude", "--print", "--", "-p", "--", *flag).out


def test_opencode_keeps_the_settings_in_its_variable(launch, monkeypatch):
    own = {"permission": {"bash": "ask"}, "provider": {"other": {}}, "model": "other/big"}
    monkeypatch.setenv("OPENCODE_CONFIG_CONTENT", json.dumps(own))
    setup = AGENTS["opencode"].setup(Server("http://localhost", "m", 50_000))
    config = json.loads(setup.variables["OPENCODE_CONFIG_CONTENT"])
    assert (config["permission"], config["model"]) == ({"bash": "ask"}, "strata/m")
    assert config["provider"].keys() == {"other", "strata"}
    for unreadable in "{", "[1]":
        monkeypatch.setenv("OPENCODE_CONFIG_CONTENT", unreadable)
        assert "OPENCODE_CONFIG_CONTENT" in launch("opencode", "--print", status=2).err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_qwen_keeps_the_defaults_that_its_variable_names(monkeypatch, tmp_path, encoding):
    (own := tmp_path / "own.json").write_text('{"model": {"maxSessionTurns": 5}}', encoding)
    monkeypatch.setenv("QWEN_CODE_SYSTEM_DEFAULTS_PATH", str(own))
    setup = AGENTS["qwen"].setup(Server("http://localhost", "m", 70_000))
    assert json.loads(setup.variables["QWEN_CODE_SYSTEM_DEFAULTS_PATH"].text)["model"] == {
        "maxSessionTurns": 5,
        "generationConfig": {"contextWindowSize": 70_000},
    }


def test_a_proxy_is_passed_by(launch, monkeypatch):
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:9")
    monkeypatch.setenv("no_proxy", "intranet")
    assert "NO_PROXY=intranet,127.0.0.1 " in launch("pi", "--print").out


def test_no_server(launch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        url = f"http://127.0.0.1:{taken.getsockname()[1]}"
    assert f"no server answers at {url}" in launch("pi", "--print", f"--url={url}", status=1).err


def test_another_kind_of_server(launch):
    with HTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler) as other:
        threading.Thread(target=other.handle_request).start()
        url = f"--url=127.0.0.1:{other.server_port}"
        assert "not a Strata server" in launch("pi", "--print", url, status=1).err


def test_a_wrong_or_missing_key(launch, monkeypatch):
    assert "refused the key" in launch("pi", "--print", "--api-key=wröng", status=2).err
    assert "control character" in launch("pi", "--print", "--api-key=a\nb", status=2).err
    monkeypatch.delenv("STRATA_API_KEY")
    assert "needs a key" in launch("pi", "--print", status=2).err


def test_an_agent_that_is_unknown_or_not_installed(launch, monkeypatch, home):
    assert "codex, claude, opencode, qwen, pi, aider" in launch("emacs", status=2).err
    monkeypatch.setenv("PATH", str(home))
    assert "npm install -g @openai/codex" in launch("codex", status=1).err
    assert launch("codex", "--print").out


@posix
def test_an_agent_that_cannot_start():
    Path(os.environ["PATH"], "pi").write_text("#!/no/such/node\n")
    command = [sys.executable, "-m", "strata", "launch", "pi"]
    ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (ended.returncode, ended.stderr[:20]) == (1, "strata: cannot start")


def test_a_small_server_with_no_key(launch, monkeypatch):
    monkeypatch.delenv("STRATA_API_KEY")
    with Served("--context=4096") as small:
        output = launch("codex", "--print", f"--url={small.url}")
    assert "STRATA_API_KEY=none" in output.out
    assert "has 4,096; raise its --context" in output.err
