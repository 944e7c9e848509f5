"""Progress on standard error. It is drawn between measurements, never during one."""

from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn


class Steps:
    """A bar on a terminal, and otherwise a line for each step."""

    def __init__(self, total: int) -> None:
        self._total, self._begun = total, 0
        self._console = Console(stderr=True)
        self._bar = Progress(
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.description}", markup=False),
            console=self._console,
            auto_refresh=False,
            transient=True,
            disable=not self._console.is_terminal,
        )
        self._task = self._bar.add_task("", total=total)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._bar.stop()

    def begin(self, step: str) -> None:
        self._bar.update(self._task, description=step, completed=self._begun, refresh=True)
        self._begun += 1
        if self._bar.disable:
            self._console.out(f"{self._begun}/{self._total} {step}", highlight=False)
