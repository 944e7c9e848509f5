"""`strata run` and the flags that commands share."""

import io
import json
import logging
import os
import pty
import signal
import subprocess
import sys

import pytest
import typer

from strata.cli.app import main
from strata.cli.options import engine_flags
from strata.config import Config
from tests.support.scripted import TOKENIZER, says, scripted_engine

ANSWER = "Because air scatters blue light more than red."
CHILD = """
import sys, time
import strata.llm
from strata.cli.app import main
from tests.support.scripted import TOKENIZER, says, scripted_engine

def script(tokens):
    if "forever" in TOKENIZER.decode(tokens).rpartition("user")[2]:
        time.sleep(0.01)
        return TOKENIZER.encode("ab")[len(tokens) % 2]
    return says("Turn %d\\x1b[2J." % TOKENIZER.decode(tokens).count("user"))(tokens)

strata.llm.load_engine = lambda options: scripted_engine(script, chunk=64)
main()
"""


@pytest.fixture
def run(monkeypatch, capsys):
    """The command in this process, over a scripted model. Gives status, output and errors."""

    def load(options):
        command.engine = scripted_engine(says(ANSWER), **options.keywords())
        return command.engine

    def command(*arguments, pipe=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(pipe)))
        with pytest.raises(SystemExit) as ended:
            main(["run", *arguments])
        return ended.value.code, *capsys.readouterr()

    monkeypatch.setattr("strata.llm.load_engine", load)
    monkeypatch.setattr(logging.getLogger("strata"), "handlers", [])
    return command


class Terminal:
    """The command in a process of its own, on a pseudo-terminal."""

    def __init__(self, *arguments):
        self.fd, far = pty.openpty()
        command = [sys.executable, "-c", CHILD, "run", *arguments]
        self.child = subprocess.Popen(
            command,
            stdin=far,
            stdout=far,
            stderr=far,
            env=os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"},
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        os.close(far)
        self.unread = ""

    def read_until(self, text):
        while text not in self.unread:
            self.unread += os.read(self.fd, 4096).decode(errors="replace")
        seen, _, self.unread = self.unread.partition(text)
        return seen

    def enter(self, line):
        self.read_until("\x1b[?2004h")  # the prompt asks the terminal to mark pastes
        os.write(self.fd, line.encode())

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.child.kill()
        self.child.wait()
        os.close(self.fd)


def test_it_prints_the_reply_and_nothing_else(run):
    assert run("Why?") == (0, f"{ANSWER}\n", "")


def test_json_holds_the_reply_its_cause_and_timings(run):
    reply = json.loads(run("Why?", "--json", "--max-tokens", "7", "--logit-bias", "9:-1")[1])
    expected = {"text": "Because", "tokens": TOKENIZER.encode("Because"), "backend": "numpy"}
    expected |= {"finish_reason": "length", "cause": "max_tokens", "retries": 0, "loops_broken": 0}
    assert reply.items() >= expected.items()
    assert reply["prompt_ms"] > 0 and reply["decode_ms"] > 0


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_piped_prompt_is_read_as_people_save_it(encoding, run):
    assert run("--system=Be brief.", pipe="Café?\r\nWhy?\r\n".encode(encoding))[0] == 0
    prompt = TOKENIZER.decode(run.engine.model.passes[0][0].tokens)
    assert prompt == "system\nBe brief.\nuser\nCafé?\nWhy?\nassistant\n"


def test_injected_fires_as_a_user_sees_them(run, monkeypatch):
    def with_fires(windows, *flags):
        monkeypatch.setenv("STRATA_NAN_INJECT", windows)
        return run("Why?", "--spec=1", *flags)

    fire = "non-finite logits at position 23 (row 0, prompt window)\n"
    assert with_fires("1") == (0, f"{ANSWER}\n", fire)
    status, out, errors = with_fires("1,2")
    assert (status, out) == (1, "") and errors.startswith(f"{fire * 2}strata: the model's logits")
    status, out, errors = with_fires("20")
    assert (status, out) == (0, f"{ANSWER[:19]}\n") and "--nan-resume" in errors
    assert with_fires("20", "--nan-resume")[:2] == (0, f"{ANSWER}\n")
    assert with_fires("1,2", "--nan-guard", "off") == (0, f"{ANSWER}\n", "")


@pytest.mark.parametrize(
    ("arguments", "pipe", "named"),
    [
        ([], b"", "empty"),
        ([], b"caf\xe9", "not UTF-8 at byte 3"),
        (["Hi", "--temperature=-1"], b"", "temperature"),
        (["Hi", "--nan-guard", "maybe"], b"", "--nan-guard"),
        (["Hi", "--logit-bias=7"], b"", "--logit-bias"),
        (["Hi", "--max-tokens=0"], b"", "--max-tokens"),
        (["Hi", "--backend=metal"], b"", "--backend"),
        (["Hi" * 50, "--context=64"], b"", "raise --context"),
    ],
)
def test_bad_input_gets_one_line(arguments, pipe, named, run):
    status, out, errors = run(*arguments, pipe=pipe)
    assert (status, out, errors.count("\n")) == (2, "", 1) and named in errors


def test_a_chat_keeps_its_turns_and_survives_ctrl_c():
    with Terminal() as terminal:
        terminal.enter("Hello\n")
        terminal.read_until("Turn 1[2J.")  # and the escape character has not reached the terminal
        terminal.enter("forever\n")
        terminal.read_until("abab")
        terminal.child.send_signal(signal.SIGINT)
        terminal.enter("Hello\n")
        terminal.read_until("Turn 3")
        terminal.enter("/new\n")
        terminal.enter("Hello\n")
        terminal.read_until("Turn 1")
        terminal.enter("\x04")
        assert terminal.child.wait(60) == 0


@pytest.mark.parametrize("paste", ["\x1b[200~a\r/new\r\rb\r\x1b[201~\r", "a\r/new\r\rb\r"])
def test_a_chat_takes_a_paste_as_one_turn_and_has_commands(paste):
    with Terminal() as terminal:
        terminal.enter(paste)
        terminal.read_until("Turn 1")
        terminal.enter("/help\r")
        terminal.read_until("/exit")
        terminal.enter("/quit\r")
        terminal.read_until("There is no command /quit")
        terminal.enter("/etc/hosts\r")
        assert "Turn" not in terminal.read_until("Turn 2")
        terminal.enter("/exit\r")
        assert terminal.child.wait(60) == 0


def test_a_long_prompt_shows_progress_and_ctrl_c_ends_the_command_cleanly():
    with Terminal("forever " * 40) as terminal:
        assert "Reading the prompt" in terminal.read_until("abab")
        terminal.child.send_signal(signal.SIGINT)
        assert set(terminal.read_until("\r\n")) <= set("ab")
        assert terminal.child.wait(60) == 130


def test_an_engines_options_survive_as_flags_whatever_the_environment(monkeypatch):
    keywords = {"slots": 3, "capture": False, "draft_model": "-a b", "loop_break_bias": -5}
    keywords |= {"layer_split": "cpu,cpu", "pipeline_windows": True, "gpu_layers": -1}
    given, parsed, app = Config.resolve(**keywords), [], typer.Typer()

    @app.command()
    @engine_flags()
    def command(options: Config):
        parsed.append(options)

    monkeypatch.setenv("STRATA_NAN_INJECT", "1")
    app(given.flags(), standalone_mode=False)
    assert parsed == [given]


def test_help_imports_nothing_heavy():
    code = "import sys, strata.cli.app; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"numpy", "torch", "transformers", "fastapi", "tokenizers"} & set(loaded)


def test_a_pipe_beside_a_prompt_is_not_passed_over_in_silence():
    command = [sys.executable, "-c", CHILD, "run", "Review this."]
    piped = subprocess.run(command, input="a diff", capture_output=True, text=True, check=True)
    alone = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert ("--system" in piped.stderr, alone.stderr, piped.stdout) == (True, "", alone.stdout)
