"""`strata engine`."""

from strata.cli.options import engine_flags
from strata.config import Config


@engine_flags()
def command(options: Config) -> None:
    """Run one engine on standard input and output."""
    from strata.engine.children import use_one_heap

    use_one_heap()
    from strata.engine.load import load_engine
    from strata.engine.stdio import serve_stdio

    serve_stdio(lambda: load_engine(options))
