"""`kfd-tracer tail`: print a line for each event."""

import contextlib
import os
import re
from collections.abc import Iterable
from typing import ClassVar, TextIO, TypeGuard

import attrs
import click

from tracer import files, sinks
from tracer.cli import declare, tracing, values
from tracer.cli.declare import option
from tracer.cli.inputs import WindowOptions, parse_kinds_in
from tracer.cli.options.fleet import FleetOptions
from tracer.cli.options.output import OutputOptions
from tracer.cli.options.perf import PerfOptions
from tracer.cli.options.plugins import PluginOptions
from tracer.cli.options.runtime import RuntimeOptions
from tracer.cli.options.target import TargetOptions
from tracer.cli.plan import Plan, make_plan
from tracer.errors import OutputError, TracerError
from tracer.fleet import is_broker_url
from tracer.recording.inputs import Inputs
from tracer.recording.selection import Selection
from tracer.views.tail import days

# A number may be pasted as our own lines print it, with a name and a # before it.
_NUMBER = re.compile(r"(?:\w+#)?(?:(?P<decimal>[0-9]{1,10})|0x(?P<hex>[0-9a-fA-F]{1,8}))")


def _numbers(texts: Iterable[str], flag: str, example: str) -> list[int]:
    numbers = []
    for word in values.split_commas(texts):
        number = _NUMBER.fullmatch(word)
        if number is None:
            raise click.UsageError(f"{flag}: {word!r} is not {example}")
        if number["hex"]:
            numbers.append(int(number["hex"], 16))
        else:
            numbers.append(int(number["decimal"]))
    return numbers


def _open_lines(print_to: str | None, plan: Plan) -> contextlib.AbstractContextManager[TextIO]:
    """Open the place where the lines go. A file is appended to, so a wrong name loses nothing."""
    if print_to is None and plan.command:  # Standard output belongs to the command.
        stream = files.standard_stream("stderr", remedy="give --print-to PATH")
        return contextlib.nullcontext(stream)
    if print_to is None or print_to == "-":
        if plan.recording == "-":
            raise click.UsageError("-o - takes standard output, so the lines need --print-to PATH")
        stream = files.standard_stream("stdout", remedy="give --print-to PATH")
        return contextlib.nullcontext(stream)
    existing = files.identity(print_to)
    for other in plan.played_from, plan.recording:
        if other == print_to or (other and existing and files.identity(other) == existing):
            raise OutputError(
                f"{print_to} is also the input or the recording", remedy="choose another name"
            )
    return files.open_appending(print_to)


@attrs.frozen(kw_only=True)
class LineOptions:
    HEADING: ClassVar[str] = "What to print"

    kinds: tuple[str, ...] = option(
        "--kind",
        metavar="KIND",
        multiple=True,
        shell_complete=values.complete_kind,
        help="Show only this kind of record, such as stall or migration.",
    )
    min_duration_ns: int | None = option(
        "--min-duration",
        type=values.DURATION,
        help="Show only the stalls, faults and so on that lasted at least this long.",
    )
    only_pids: tuple[str, ...] = option(
        "--only-pid", metavar="PID", multiple=True, help="Show only this process."
    )
    gpus: tuple[str, ...] = option(
        "--gpu", metavar="GPU_ID", multiple=True, help="Show only this GPU."
    )
    as_json: bool = option("--json", is_flag=True, help="Print every record, as a JSON object.")
    print_to: str | None = option(
        "--print-to",
        metavar="PATH",
        type=values.PATH,
        help="Append the lines to this file, or - for stdout.  [default: stderr for a command]",
    )


@declare.command("tail", launches=True)
def command(
    lines: LineOptions,
    target: TargetOptions,
    window: WindowOptions,
    output: OutputOptions,
    runtime: RuntimeOptions,
    perf: PerfOptions,
    fleet: FleetOptions,
    plugins: PluginOptions,
) -> int:
    """Print a line for each event, as it happens. The filters may be repeated.

    \b
      kfd-tracer tail -- ./app
      sudo kfd-tracer tail --kind stall --min-duration 100ms
      kfd-tracer tail --from trace.msgpack --follow
    """
    pids = _numbers(lines.only_pids, "--only-pid", "a pid, like 4242")
    if target.source is not None and target.pid is not None:
        # In a file, a pid can only be a filter.
        pids.append(target.pid)
        target = attrs.evolve(target, pid=None)
    pids = _as_on_the_host(pids, target.source)
    gpu_ids = _numbers(lines.gpus, "--gpu", "a gpu_id: kfd-tracer list shows them")
    kinds = parse_kinds_in(target.source, lines.kinds, "--kind")

    selection = _selection(window, target)
    plan = make_plan(target, perf, runtime, fleet, plugins, selection=selection, in_time_order=True)
    if output.output is not None:
        output.add_recording(plan, output.output)
    with _open_lines(lines.print_to, plan) as file:
        terminal = sinks.Terminal(
            file,
            json=lines.as_json,
            kinds=kinds,
            pids=pids,
            gpu_ids=gpu_ids,
            min_duration_ns=lines.min_duration_ns,
            hosts=_is_merged(target.source),
            dates=not lines.as_json and _spans_days(target.source),
        )
        plan.sinks.append(terminal)
        return tracing.run(plan)


def _selection(window: WindowOptions, target: TargetOptions) -> Selection | None:
    if window == WindowOptions():
        return None
    if target.source is None or is_broker_url(target.source):
        raise click.UsageError(
            "--since, --until, --around, --host and --job go with --from and a file or a folder"
        )
    return window.selection()


def _is_stored(source: str | None) -> TypeGuard[str]:
    """Whether we can look ahead in it. Whatever is wrong with it is left for the replay to say."""
    return source is not None and (os.path.isfile(source) or os.path.isdir(source))


def _as_on_the_host(pids: list[int], source: str | None) -> list[int]:
    """Add the host's pid of each process that has one of `pids` inside its container."""
    if pids and _is_stored(source):
        with contextlib.suppress(TracerError, ValueError):
            return sorted({*pids, *Inputs([source], Selection.of(pids=pids)).chosen_pids()})
    return pids


def _spans_days(source: str | None) -> bool:
    if _is_stored(source):
        with contextlib.suppress(TracerError):
            return days.spans_days(Inputs([source]).preview())
    return False


def _is_merged(source: str | None) -> bool:
    return source is not None and (is_broker_url(source) or os.path.isdir(source))
