"""`strata run`: one reply, or a chat."""

import json
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias

import typer

from strata.cli.options import chat_flags, engine_flags, sampling_flags
from strata.config import ChatConfig, Config
from strata.encoding import as_text
from strata.errors import InputError, NonFiniteError, OutOfMemoryError
from strata.sampling import Sampling, whole_number
from strata.terminal import encodable

if TYPE_CHECKING:
    from strata.llm import Reply, Stream

MAX_PIPE_BYTES = 16 * 2**20

Messages: TypeAlias = list[dict[str, Any]]

_HELP = """\
/new   start afresh
/help  show this
/exit  leave, as does Ctrl-D
Enter sends a turn, and Alt-Enter starts a new line in it. A paste is one turn.
Ctrl-C stops a reply, or clears the line."""
_COMMAND = re.compile(r"/[a-z?]+")
# A model's text must not drive the terminal that shows it.
_NO_CONTROLS = dict.fromkeys({*range(32), *range(127, 160)} - {ord("\n"), ord("\t")})


@engine_flags(without=("slots",))
@chat_flags()
@sampling_flags()
def command(
    options: Config,
    chat: ChatConfig,
    sampling: Sampling,
    prompt: Annotated[
        str | None,
        typer.Argument(metavar="PROMPT", help="Left out: read a pipe, or open a chat."),
    ] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system prompt.")] = None,
    max_tokens: Annotated[
        int | None, typer.Option(metavar="N", help="The longest reply; by default, no limit.")
    ] = None,
    stop: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="End before this text. Repeatable.")
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the whole reply, its cause and its timings.")
    ] = False,
) -> None:
    """Stream a model's reply to a prompt."""
    if max_tokens is not None:
        whole_number("--max-tokens", max_tokens, 1, 2**63 - 1)
    if prompt == "-" or (prompt is None and not sys.stdin.isatty()):
        prompt = _read_pipe()
    elif Path("/dev/stdin").is_fifo():
        _note("strata: the pipe is not read beside a prompt; for both, use --system")
    if prompt is not None and not prompt.strip():
        raise InputError('the prompt is empty: give one, as in strata run "Why is the sky blue?"')
    from strata.llm import LLM

    with LLM(**options.keywords(), **chat.keywords()) as llm:
        start = partial(llm.stream, sampling=sampling, max_tokens=max_tokens, stop=stop or ())
        opening = [] if system is None else [_message("system", system)]
        if prompt is None:
            _chat(start, opening, as_json)
            return
        messages = [*opening, _message("user", prompt)] if opening else prompt
        if _show(start(messages), as_json).cause == "cancel":
            raise KeyboardInterrupt


def _chat(start: Callable[[Messages], "Stream"], opening: Messages, as_json: bool) -> None:
    _note("/help lists the commands.")
    messages = opening
    for turn in _turns():
        match turn.strip():
            case "/exit":
                return
            case "/new":
                messages = opening
            case "/help" | "/?":
                _note(_HELP)
            case command if _COMMAND.fullmatch(command):
                _note(f"There is no command {command}.\n{_HELP}")
            case said if said:
                asked = [*messages, _message("user", turn.strip("\n"))]
                try:
                    messages = [*asked, _show(start(asked), as_json).message]
                except (InputError, NonFiniteError, OutOfMemoryError) as error:
                    _note(f"strata: {error}")


def _turns() -> Iterator[str]:
    """What the user enters, up to Ctrl-D."""
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
    from prompt_toolkit.output import create_output

    keys = KeyBindings()

    @keys.add("enter")
    def send(event: KeyPressEvent) -> None:
        # Not every terminal marks a paste. But no typist has the next key in with this one.
        if event.key_processor.input_queue:
            event.current_buffer.insert_text("\n")
        else:
            event.current_buffer.validate_and_handle()

    @keys.add("escape", "enter")
    def new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    session = PromptSession[str]("> ", key_bindings=keys, output=create_output(sys.stderr))
    with suppress(EOFError):
        while True:
            with suppress(KeyboardInterrupt):
                yield session.prompt()


def _show(stream: "Stream", as_json: bool) -> "Reply":
    """Print a reply. Ctrl-C cancels it."""
    from strata.chat.blocks import FAULTS

    hidden = _NO_CONTROLS if sys.stdout.isatty() else {}
    with suppress(KeyboardInterrupt), stream:
        for piece in stream:
            if not as_json:
                print(encodable(piece.translate(hidden)), end="", flush=True)
    reply = stream.reply
    print(json.dumps(asdict(reply)) if as_json else "", flush=True)
    reasons = FAULTS | {"context": "the context is full; raise --context"}
    if reply.cause in reasons and not as_json:
        _note(f"strata: the reply was cut short: {reasons[reply.cause]}")
    return reply


def _read_pipe() -> str:
    data = sys.stdin.buffer.read(MAX_PIPE_BYTES + 1)
    if len(data) > MAX_PIPE_BYTES:
        raise InputError(f"the piped prompt is longer than {MAX_PIPE_BYTES // 2**20} MiB")
    try:
        text = as_text(data).read()
    except UnicodeDecodeError as error:
        raise InputError(
            f"the piped prompt is not UTF-8 at byte {error.start}: convert it"
        ) from None
    if "\0" in text:
        raise InputError("the piped prompt holds NUL bytes: give text, in UTF-8")
    return text.strip("\n")


def _message(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


def _note(text: str) -> None:
    print(text, file=sys.stderr)
