"""A progress bar on stderr, shown only on a terminal and only once the work proves long."""

import os
import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

DELAY_S = 0.5
REFRESH_S = 0.1


class Bar:
    """Call `show` as often as you like, and `close` before printing anything."""

    def __init__(self, *, wanted: bool = True) -> None:
        self._wanted = wanted and _is_ours(2)
        self._due = time.monotonic() + DELAY_S
        self._progress: Progress | None = None

    def show(self, doing: str, done_bytes: int, total_bytes: int | None) -> None:
        if not self._wanted or time.monotonic() < self._due:
            return
        self._due = time.monotonic() + REFRESH_S
        if self._progress is None:
            self._progress = _make()
            self._progress.add_task(doing, total=total_bytes or None, completed=done_bytes)
            self._progress.start()
        task = self._progress.task_ids[0]
        self._progress.update(task, description=doing, completed=done_bytes, refresh=True)

    def close(self) -> None:
        if self._progress:
            self._progress.stop()
            self._progress = None


def _is_ours(fd: int) -> bool:
    """Whether this is a terminal that can redraw a line, and we are not in its background."""
    if not os.isatty(fd) or os.environ.get("TERM") == "dumb":
        return False
    try:
        return os.tcgetpgrp(fd) == os.getpgrp()
    except OSError:  # not the controlling terminal, so it has no job control over us
        return True


def _make() -> "Progress":
    from rich import progress
    from rich.console import Console

    class Steady(Console):
        def show_cursor(self, show: bool = True) -> bool:
            return False  # a kill would leave it hidden

    return progress.Progress(
        progress.TextColumn("{task.description}"),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.DownloadColumn(binary_units=True),
        progress.TimeRemainingColumn(),
        console=Steady(stderr=True),
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
