"""The job's own work on the GPU, and the events of the workers that it starts."""

import re
from typing import TYPE_CHECKING, ClassVar

import attrs
import click

from tracer import sources
from tracer.cli import values
from tracer.cli.declare import option
from tracer.cli.options.target import needs_a_command
from tracer.cli.plan import Plan

if TYPE_CHECKING:
    from tracer.runtime import Profile

_DISPATCH_RANGE = re.compile(r"(?P<first>[0-9]{1,18})(?P<dash>-(?P<last>[0-9]{1,18})?)?")
_NO_LAST_DISPATCH = 2**63


def _parse_dispatches(text: str) -> range:
    found = _DISPATCH_RANGE.fullmatch("".join(text.split()))
    if found:
        first = last = int(found["first"])
        if found["dash"]:
            last = int(found["last"] or _NO_LAST_DISPATCH)
        if 1 <= first <= last:
            return range(first, last + 1)
    raise ValueError(f"{text!r} is not a range: write 5, 1-10 or 100-, counting from 1")


@attrs.frozen(kw_only=True)
class RuntimeOptions:
    HEADING: ClassVar[str] = "The job's workers and its work on the GPU"

    runtime: bool = option(
        "--runtime",
        is_flag=True,
        help="Also record the job's HIP calls, kernels, copies, allocations and ROCTX ranges. "
        "This loads a small library into the job.",
    )
    children: bool = option(
        "--children",
        is_flag=True,
        help="Cover the command's workers without root. This is the default, and asking for it "
        "makes a missing C part an error.",
    )
    runtime_buffer: int | None = option(
        "--runtime-buffer",
        type=values.SIZE,
        help="Each process's room for --runtime records, at 96 bytes each.  [default: 24M]",
    )
    gpu_counters: tuple[str, ...] = option(
        "--gpu-counters",
        metavar="NAME,...",
        multiple=True,
        help="Read GPU counters around each kernel, by name (SQ_WAVES) or as BLOCK:ID. Kernels "
        "then run one at a time. Implies --runtime.",
    )
    gpu_kernels: tuple[str, ...] = option(
        "--gpu-kernels",
        metavar="PATTERN",
        multiple=True,
        help="Count only kernels with this in their name; * and ? are wildcards. May be repeated.",
    )
    gpu_dispatches: range | None = option(
        "--gpu-dispatches",
        metavar="FIRST-LAST",
        type=values.Parsed("range", _parse_dispatches),
        help="Count only these runs of the matching kernels in each process: 5, 1-10 or 100-.",
    )

    @property
    def records_activity(self) -> bool:
        """Whether the job's calls, copies and kernels are wanted."""
        return self.runtime or bool(self.gpu_counters)

    def configure(self, plan: Plan) -> None:
        self._check(plan)
        if not self.records_activity and not self.children:
            return
        from tracer.runtime import buffer

        try:
            source = sources.Runtime(
                activity=self.records_activity,
                profile=self._profile(),
                **values.given(buffer_bytes=self.runtime_buffer),
            )
        except ValueError as error:
            raise click.UsageError(str(error)) from None
        plan.sources.append(source)
        if plan.target == "command":
            buffer.load_shim()  # If it was not built, say that and nothing else.

    def _check(self, plan: Plan) -> None:
        if not self.gpu_counters and (self.gpu_kernels or self.gpu_dispatches):
            raise click.UsageError("--gpu-kernels and --gpu-dispatches need --gpu-counters")
        if self.runtime_buffer is not None and not self.records_activity:
            raise click.UsageError("--runtime-buffer needs --runtime")
        if plan.target == "command":
            if self.children and not plan.covers_children:
                raise click.UsageError("give only one of --children and --no-children")
            return
        if self.gpu_counters:
            raise click.UsageError(needs_a_command("--gpu-counters"))
        if self.runtime and plan.target != "pid":
            raise click.UsageError(f"{needs_a_command('--runtime')}, or --pid to list code objects")
        if self.children and not self.runtime:
            raise click.UsageError(needs_a_command("--children"))

    def _profile(self) -> "Profile | None":
        if not self.gpu_counters:
            return None
        from tracer.runtime import Profile

        names = re.findall(r"[^,\s]+", ",".join(self.gpu_counters))
        return Profile(names, kernels=self.gpu_kernels, dispatches=self.gpu_dispatches)
