"""`strata serve`: the HTTP server."""

from typing import TYPE_CHECKING

from strata.cli.options import engine_flags, server_flags
from strata.config import Config, ServerConfig

if TYPE_CHECKING:
    from strata.cluster.replica import Opener


@engine_flags(serving=True)
@server_flags()
def command(options: Config, server: ServerConfig) -> None:
    """Serve a model over OpenAI's and Anthropic's APIs."""
    from strata.engine.children import use_one_heap

    use_one_heap()
    import asyncio

    from strata.chat.prompter import Prompter
    from strata.server.lifetime import listen, serve
    from strata.text import load_tokenizer
    from strata.text.load import read_template

    with listen(server.host, server.port) as listener:
        tokenizer = load_tokenizer(
            options.model,
            chat_template=read_template(server.chat_template),
            trust_remote_code=options.trust_remote_code,
        )
        prompter = Prompter(
            tokenizer,
            server,
            stream_arguments=server.stream_arguments,
            loop_break=options.loop_break,
        )
        asyncio.run(serve(listener, _openers(options, server), prompter, options, server))


def _openers(options: Config, server: ServerConfig) -> "list[Opener]":
    if server.ray is None:
        from strata.cluster.placement import local_openers

        return local_openers(options, server.replicas)
    from strata.cluster.ray import ray_openers

    return ray_openers(server.ray, options, server.replicas)
