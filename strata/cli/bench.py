"""`strata bench`: measure this machine, or compare the results of several."""

import shlex
import sys
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from strata.cli.options import engine_flags
from strata.config import Config
from strata.errors import InputError, StrataError
from strata.sampling import whole_number
from strata.tools.bench.cases import CASES, choose_cases
from strata.tools.bench.report import MAX_DEPTHS

MAX_ROWS = 1024

_ENGINE_FLAGS = {
    *("device", "dtype", "context", "layer_split", "gpu_layers", "trust_remote_code", "backend"),
    *("slots", "capture", "pipeline_windows", "nan_guard", "loop_break", "kv_dtype", "cpu_moe"),
}

app = typer.Typer()


@app.callback(invoke_without_command=True)
@engine_flags(without=Config.declared().keys() - _ENGINE_FLAGS)
def measure(
    invocation: typer.Context,
    options: Config,
    full: Annotated[
        bool, typer.Option("--full", help="Add the variants: other types, sizes and shapes.")
    ] = False,
    case: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help=f"Only this case. Repeatable: {', '.join(CASES)}."),
    ] = None,
    rows: Annotated[
        list[int] | None,
        typer.Option(
            metavar="N", help="Rows a call. Repeatable.", show_default="1, 4, 32; on a GPU also 256"
        ),
    ] = None,
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="Time this model's prefill and decoding too.")
    ] = None,
    prompt_tokens: Annotated[
        int, typer.Option(metavar="N", help="For --model: a stream's prompt.")
    ] = 128,
    depth: Annotated[
        list[int] | None,
        typer.Option(
            metavar="N",
            help="For --model: the tokens of a long conversation. Repeatable.",
            show_default="1024; on a GPU 4096 and 32768",
        ),
    ] = None,
    label: Annotated[
        str | None,
        typer.Option(metavar="TEXT", help="The machine's name.", show_default="its best device"),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="FILE",
            help="The results.",
            show_default="strata-bench-TIME.json",
        ),
    ] = None,
) -> None:
    """Time the kernels on every backend, beside their peers, and save the results."""
    if invocation.invoked_subcommand:
        return
    from strata.tools.bench import files

    cases = choose_cases(case or (), full)
    counts = [whole_number("--rows", count, 1, MAX_ROWS) for count in rows or ()]
    whole_number("--prompt-tokens", prompt_tokens, 1, 2**31 - 1)
    depths = {whole_number("--depth", tokens, 1, 2**31 - 1) for tokens in depth or ()}
    if len(depths) > MAX_DEPTHS:
        raise InputError(f"--depth may be given at most {MAX_DEPTHS} times")
    output = output or Path(f"strata-bench-{datetime.now():%Y%m%d-%H%M%S}.json")
    files.check_writable(output)

    from strata.tools.bench import decoding, survey, tables, text

    report = survey.survey(
        replace(options, model=model or ""),
        cases,
        counts,
        lengths=None if model is None else decoding.Lengths(prompt_tokens, sorted(depths)),
        label=label and text.printable(label),
        command=text.printable(shlex.join(["strata", *sys.argv[1:]])),
    )
    try:
        files.save(report, output)
    finally:
        text.print_tables(tables.tables_of([report]))
    print(f"Saved {output}", file=sys.stderr)
    if failures := report.failures():
        raise StrataError(f"{len(failures)} of Strata's results failed; the first: {failures[0]}")


@app.command()
def compare(
    results: Annotated[
        list[Path], typer.Argument(metavar="FILE...", help="Results that `strata bench` saved.")
    ],
    html: Annotated[
        Path, typer.Option("--html", "--output", "-o", metavar="FILE", help="The page.")
    ] = Path("strata-bench.html"),
    svg: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also save the first run against its peers.")
    ] = None,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print tables as Markdown.")] = False,
) -> None:
    """Set machines side by side, as tables and as one HTML page with plots."""
    from strata.tools.bench import files, page, tables, text

    reports = files.load_all(results)
    outputs = [(html, page.html_page), *([(svg, page.headline_svg)] if svg else [])]
    for path, _ in outputs:
        files.check_writable(path)
        if path.exists() and any(map(path.samefile, results)):
            raise InputError(f"{path} is one of the results: choose another file to write")
    show = text.print_markdown if markdown else text.print_tables
    show(tables.tables_of(reports))
    for path, render in outputs:
        files.write_text(path, render(reports))
        print(f"Saved {path}", file=sys.stderr)
