"""`strata serve`: the HTTP server."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from strata.cli.options import engine_flags
from strata.engine.options import EngineOptions
from strata.errors import InputError

if TYPE_CHECKING:
    from strata.engine.replica import Opener

_MAX_TEMPLATE_BYTES = 2**20


def _flag(help: str, **more: Any) -> Any:
    return typer.Option(help=help, rich_help_panel="Server", **more)


@engine_flags()
def command(
    options: EngineOptions,
    host: Annotated[str, _flag("The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, _flag("0 takes any free one.", min=0, max=65535)] = 8080,
    api_key: Annotated[str | None, _flag("Require this key.", envvar="STRATA_API_KEY")] = None,
    replicas: Annotated[
        int, _flag("Engines; --device may list a device each.", min=1, max=1024)
    ] = 1,
    ray: Annotated[str | None, _flag("Run them on this Ray cluster.", metavar="ADDRESS")] = None,
    chat_template: Annotated[
        Path | None, _flag("A Jinja file to use instead.", metavar="FILE")
    ] = None,
    tool_format: Annotated[
        str | None,
        _flag("hermes, qwen-xml or llama.", metavar="NAME", show_default="the template's"),
    ] = None,
    max_queue: Annotated[int, _flag("Requests that may wait for a slot.", min=0)] = 256,
    max_body_mib: Annotated[int, _flag("The largest request body.", min=1)] = 16,
    engine_timeout: Annotated[
        float, _flag("Restart an engine that is silent for this many seconds.", min=0.1)
    ] = 120,
    drain_timeout: Annotated[
        float, _flag("Seconds that open requests get after SIGTERM.", min=0)
    ] = 30,
) -> None:
    """Serve a model over OpenAI's and Anthropic's APIs."""
    import asyncio

    from strata.models.text import load_tokenizer
    from strata.server.lifetime import listen, serve
    from strata.server.limits import Limits
    from strata.server.prompter import Prompter

    if api_key is not None and not (api_key and api_key == api_key.strip()):
        raise InputError("--api-key must not be empty, nor start or end with white space")
    limits = Limits(
        body_bytes=max_body_mib * 2**20,
        queue=max_queue,
        silence_seconds=engine_timeout,
        drain_seconds=drain_timeout,
    )
    with listen(host, port) as listener:
        tokenizer = load_tokenizer(
            options.model.model,
            chat_template=_read_template(chat_template) if chat_template else None,
            trust_remote_code=options.model.trust_remote_code,
        )
        prompter = Prompter(tokenizer, tool_format)
        serving = serve(
            listener,
            _openers(options, replicas, ray),
            prompter,
            model=options.model.model,
            host=host,
            api_key=api_key,
            resume=options.settings.nan_resume,
            limits=limits,
        )
        asyncio.run(serving)


def _openers(options: EngineOptions, replicas: int, ray: str | None) -> "list[Opener]":
    if ray is None:
        from strata.engine.replica_placement import local_openers

        return local_openers(options, replicas)
    from strata.engine.replica_ray import ray_openers

    return ray_openers(ray, options, replicas)


def _read_template(path: Path) -> str:
    """As an editor on any system may have saved it."""
    try:
        with path.open("rb") as file:
            raw = file.read(_MAX_TEMPLATE_BYTES + 1)
        text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InputError(f"--chat-template: cannot read {path} as UTF-8 text: {error}") from None
    if len(raw) > _MAX_TEMPLATE_BYTES or "messages" not in text or "{%" not in text:
        raise InputError(f"--chat-template: {path} is not a Jinja template that reads `messages`")
    return text
