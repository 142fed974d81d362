"""A launched job that died of a signal. That comes first in a report."""

import signal
from collections.abc import Iterator
from typing import NamedTuple

from tracer.analysis.findings.facts import Facts, ProcessFacts
from tracer.analysis.report.results import Finding

_SHELL_OFFSET = 128  # a shell reports death by signal N as the exit status 128 + N
# Somebody asked the job to stop with these, so they are said but are no finding.
_ASKED_TO_STOP = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGPIPE")
_CRASH_ADVICE = (
    "Read the job's own error output, where the ROCm runtime says why it aborts. To find the line, "
    "run it under rocgdb, or allow a core dump with ulimit -c unlimited."
)
_KILL_ADVICE = (
    "SIGKILL comes from outside the job: the kernel when memory runs out (see dmesg), a "
    "scheduler's time or memory limit, or a person."
)


class Death(NamedTuple):
    """How a job ended. It is not `certain` where we have only an exit status, as of a wrapper."""

    job: ProcessFacts
    signal_name: str
    certain: bool

    @property
    def words(self) -> str:
        """What follows the job's name in a sentence."""
        if self.certain:
            return f"was killed by {self.signal_name}"
        status = self.job.process.exit_status
        return f"exited with status {status}, which usually means death by {self.signal_name}"


def deaths(facts: Facts) -> Iterator[Death]:
    """Yield each launched job that a signal ended."""
    for job in facts.processes:
        process = job.process
        if process.signal is not None:
            yield Death(job, _name(process.signal) or f"signal {process.signal}", certain=True)
        elif process.exit_status is not None:
            name = _name(process.exit_status - _SHELL_OFFSET)
            if name is not None:
                yield Death(job, name, certain=False)


def interruption(facts: Facts) -> str | None:
    """Return a sentence about a job that was asked to stop, if there is one."""
    for death in deaths(facts):
        if death.signal_name in _ASKED_TO_STOP:
            return f"{death.job.who} {death.words}."
    return None


def find(facts: Facts) -> Iterator[Finding]:
    """Yield a finding for each job that crashed or was killed."""
    for death in deaths(facts):
        if death.signal_name in _ASKED_TO_STOP:
            continue
        job = death.job
        evidence = f"Its exit status was {job.process.exit_status}."
        advice = _KILL_ADVICE if death.signal_name == "SIGKILL" else _CRASH_ADVICE
        runtime = facts.state.homes[job.life.index].header.settings.get("runtime")
        if isinstance(runtime, dict) and runtime.get("activity"):
            evidence += " It ran with --runtime, which loads a library of ours into the job."
            advice += " To rule out our library, run it again without --runtime."
        yield job.finding("job-killed", death.words, evidence, advice, None)


def _name(number: int) -> str | None:
    try:
        return signal.Signals(number).name
    except ValueError:
        return None
