"""What the `kfd_trace` fixture gives a test.

Only a trace that has ended is known in full: a stall may still be open, and the driver's counters
are read one last time. So each question ends the running trace, reads all of the test's
recordings, and starts another trace for whatever the test does next.
"""

import contextlib
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

import pytest

from tracer import analysis, sinks, sync
from tracer.recording.reader import read
from tracer.sources import Causes, Host, Kfd
from tracer.testing.simulated_gpu import SimulatedGpu
from tracer.testing.story import Story
from tracer.trace.nursery import Source


class TraceGuard:
    """A trace of the running test and the processes that it starts.

    `folder` holds its recordings, for `kfd-tracer report`.
    """

    def __init__(self, folder: Path, sources: Sequence[Source] | None, story: Story | None) -> None:
        self.folder = folder
        self._sources = sources
        self._story = story
        self._running = contextlib.ExitStack()
        self._traces = 0

    def report(self) -> "analysis.Report":
        """Return the report on the test so far. Tracing goes on afterwards."""
        self._running.close()
        with read(self.folder) as recording:
            report = analysis.analyse(recording)
        self._start()
        return report

    def fail_if(self, *conditions: str) -> None:
        """Fail the test if one of these is true of it so far, such as "stalled>100ms".

        The conditions are those of `--fail-if`. One that could not be checked never passes: the
        test is skipped on a machine with no AMD GPU, and otherwise fails with the reason.
        """
        __tracebackhide__ = True
        if not conditions:
            raise ValueError('give at least one condition, such as "stalled>100ms"')
        report = self.report()
        checks = analysis.check(report, *conditions)
        problems = [check for check in checks if check.outcome != "passed" or check.caveat]
        if not problems:
            return
        lines = [check.message for check in problems]
        if all(check.no_gpu for check in problems):
            pytest.skip(" ".join(lines))
        lines += [report.summary, f"For more: kfd-tracer report {shlex.quote(str(self.folder))}"]
        pytest.fail("\n".join(lines))

    def _start(self) -> None:
        sources = self._sources
        if self._story is not None:
            sources = [SimulatedGpu(self._story, paced=False), *(sources or ())]
            self._story = Story()  # It is told only once.
        elif sources is None:
            sources = [Kfd(children=True), Host(), Causes()]
        self._traces += 1
        file = sinks.File(self.folder / f"{self._traces:04}.msgpack")
        self._running.enter_context(sync.open_trace(sources=sources, sinks=[file]))


@contextlib.contextmanager
def open_guard(
    folder: Path, *, sources: Sequence[Source] | None = None, story: Story | None = None
) -> Iterator[TraceGuard]:
    """Trace the calling process into `folder`, with these sources or else the usual ones."""
    guard = TraceGuard(folder, sources, story)
    with guard._running:
        guard._start()
        yield guard
