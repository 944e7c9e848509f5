"""`strata replay`: finds the loops in saved transcripts."""

from typing import Annotated, Literal

import typer

from strata.config import setting


def command(
    files: Annotated[
        list[str],
        typer.Argument(
            metavar="FILE...",
            help="An agent's log, chat messages, token ids or plain text; - is the pipe.",
        ),
    ],
    model: Annotated[
        str | None, typer.Option(help="Whose tokenizer to use; by default SmolLM2's.")
    ] = None,
    level: Annotated[
        Literal["on", "strong"],
        typer.Option(help="on finds exact loops; strong also counted loops and near-loops."),
    ] = "strong",
    form: Annotated[
        Literal["auto", "json", "ids", "text"],
        typer.Option("--format", help="What the files hold: auto, json, ids or text."),
    ] = "auto",
    loop_break_min: Annotated[
        str | None, typer.Option(metavar="N", help="The fewest repeated tokens that make a loop.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Find the loops in saved transcripts, and what each level would have caught."""
    from strata.config import DEFAULT_MODEL
    from strata.text import load_tokenizer
    from strata.tools.replay.report import print_json, print_text
    from strata.tools.replay.survey import Survey

    min_run = setting("loop_break_min", loop_break_min)
    survey = Survey(load_tokenizer(model or DEFAULT_MODEL), level, min_run)
    news = (item for file in files for item in survey.read(file, form))
    (print_json if as_json else print_text)(news, survey.totals)
    if survey.totals.unreadable:
        raise typer.Exit(2)
