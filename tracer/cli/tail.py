"""kfd-tracer tail"""

import contextlib
import os
import re
import sys
from collections.abc import Iterable
from typing import Any, TextIO

import click

from tracer.cli.options import fleet, output, perf, plugins, runtime, target
from tracer.cli.plan import with_options
from tracer.cli.values import DURATION
from tracer.errors import OutputError, remedy

_GROUPS = perf, runtime, fleet, plugins


def _numbers(texts: Iterable[str], option: str, example: str) -> list[int]:
    numbers = []
    for word in (word.strip() for text in texts for word in text.split(",")):
        if not (found := re.fullmatch(r"(?:\w+#)?([0-9]{1,10}|0x[0-9a-fA-F]{1,8})", word)):
            raise click.UsageError(f"{option}: {word!r} is not {example}")
        numbers.append(int(found[1], 16 if "x" in found[1] else 10))
    return numbers


def _open(path: str, stack: contextlib.ExitStack, *others: str | None) -> TextIO:
    """Appends, so that a wrong name loses nothing."""
    from tracer.recording.merge import identity

    if path == "-":
        return sys.stdout
    if any(
        other == path or identity(other) == (identity(path) or ()) for other in filter(None, others)
    ):
        raise OutputError(f"{path} is also the input or the recording: choose another name")
    try:
        return stack.enter_context(open(path, "a", encoding="utf-8"))
    except OSError as error:
        raise OutputError(f"cannot write {path}: {remedy(error)}") from error


@click.command("tail", context_settings=target.CONTEXT)
@click.option("--json", "as_json", is_flag=True, help="Print every record, as a JSON object.")
@click.option("--kind", "kinds", metavar="KIND", multiple=True, help="Show this kind of record.")
@click.option("--only-pid", "only_pids", metavar="PID", multiple=True, help="Show this process.")
@click.option("--gpu", "gpus", metavar="GPU_ID", multiple=True, help="Show this GPU.")
@click.option("--min-duration", type=DURATION, help="Show only spans that lasted this long.")
@click.option(
    "--print-to",
    metavar="PATH",
    type=click.Path(allow_dash=True, readable=False),
    help="Append the lines to this file, or - for stdout.  [default: stderr for a command]",
)
@with_options(output, target, *_GROUPS)
def command(**options: Any) -> int:
    """Print one line a record, as it happens. The filters may be repeated.

    \b
      kfd-tracer tail -- ./app
      sudo kfd-tracer tail --kind stall --min-duration 100ms
      kfd-tracer tail --from trace.msgpack --follow
    """
    from tracer.cli import tracing
    from tracer.sinks.terminal import Terminal

    pids = _numbers(options["only_pids"], "--only-pid", "a pid, like 4242")
    if options["source"] is not None and options["pid"]:  # in a file, a pid can only be a filter
        pids.append(options["pid"])
        options["pid"] = None
    gpu_ids = _numbers(options["gpus"], "--gpu", "a gpu_id: kfd-tracer list shows them")
    kinds = target.parse_kinds(options["kinds"], "--kind")
    plan = tracing.make_plan(options, *_GROUPS)
    if options["output"] is not None:
        output.add_recording(plan, options, options["output"])
    if plan.recording == "-" and options["print_to"] in (None, "-"):
        raise click.UsageError("-o - takes standard output, so the lines need --print-to PATH")
    with contextlib.ExitStack() as stack:
        file = sys.stderr if plan.command else sys.stdout
        if options["print_to"] is not None:
            file = _open(options["print_to"], stack, options["source"], plan.recording)
        elif file is None and plan.command:  # stdout is the command's
            raise OutputError("stderr is closed: give --print-to PATH")
        terminal = Terminal(
            file,
            json=options["as_json"],
            kinds=kinds,
            pids=pids,
            gpu_ids=gpu_ids,
            min_duration_ns=options["min_duration"],
            hosts=_is_merged(options["source"]),
        )
        plan.sinks.append(terminal)
        return tracing.run(plan)


def _is_merged(source: str | None) -> bool:
    return source is not None and ("://" in source or os.path.isdir(source))
