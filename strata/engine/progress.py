"""A bar for a prompt that takes more than one chunk, on a terminal's standard error."""

import sys
from typing import TYPE_CHECKING, Self

from strata.core.request import Progress

if TYPE_CHECKING:
    import rich.progress


class PromptBar:
    def __init__(self) -> None:
        self._bar: rich.progress.Progress | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._hide()

    def show(self, progress: Progress) -> None:
        if progress.read == progress.total:
            self._hide()
        elif sys.stderr.isatty():
            self._bar = self._bar or _new_bar(progress.total)
            self._bar.update(self._bar.task_ids[0], completed=progress.read, refresh=True)

    def _hide(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None


def _new_bar(total: int) -> "rich.progress.Progress":
    from rich import console, progress

    bar = progress.Progress(
        "Reading the prompt",
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        console=console.Console(stderr=True),
        transient=True,
        auto_refresh=False,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    bar.add_task("", total=total)
    bar.start()
    return bar
