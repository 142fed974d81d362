"""--runtime, --children and --gpu-counters: the job's own work, and its workers' events."""

import re
from typing import Any

import click

from tracer.cli.plan import Plan
from tracer.cli.values import SIZE

_NO_LAST = 2**63


def _parse_range(context: click.Context, option: click.Parameter, text: str | None) -> range | None:
    if text is None:
        return None
    if found := re.fullmatch(r"([0-9]{1,18})(-([0-9]{1,18})?)?", "".join(text.split())):
        first = int(found[1])
        last = int(found[3] or _NO_LAST) if found[2] else first
        if 1 <= first <= last:
            return range(first, last + 1)
    raise click.BadParameter(f"{text!r} is not a range: write 5, 1-10 or 100-, counting from 1")


OPTIONS: list[Any] = [
    click.option(
        "--runtime",
        is_flag=True,
        help="Add the job's HIP calls, copies, kernels and code objects. Implies --children.",
    ),
    click.option(
        "--children",
        is_flag=True,
        help="Get the driver's events for the command's workers too, without root.",
    ),
    click.option(
        "--runtime-buffer",
        type=SIZE,
        help="Each process's room for --runtime records, at 96 bytes each.  [default: 24M]",
    ),
    click.option(
        "--gpu-counters",
        metavar="NAME,...",
        multiple=True,
        help="Read GPU counters around each kernel, by name (SQ_WAVES) or as BLOCK:ID. Kernels "
        "then run one at a time. Implies --runtime.",
    ),
    click.option(
        "--gpu-kernels",
        metavar="PATTERN",
        multiple=True,
        help="Count only kernels with this in their name; * and ? are wildcards. May be repeated.",
    ),
    click.option(
        "--gpu-dispatches",
        metavar="FIRST-LAST",
        callback=_parse_range,
        help="Count only these of each process's matching dispatches: 5, 1-10 or 100-.",
    ),
]


def configure(plan: Plan, options: dict[str, Any]) -> None:
    counters, size = options.get("gpu_counters"), options.get("runtime_buffer")
    kernels, dispatches = options.get("gpu_kernels", ()), options.get("gpu_dispatches")
    activity = bool(options.get("runtime") or counters)
    if not counters and (kernels or dispatches):
        raise click.UsageError("--gpu-kernels and --gpu-dispatches need --gpu-counters")
    if size is not None and not activity:
        raise click.UsageError("--runtime-buffer needs --runtime")
    if not activity and not options.get("children"):
        return
    if plan.target != "command" and (counters or not activity or plan.target != "pid"):
        name = "--gpu-counters" if counters else "--runtime" if activity else "--children"
        other = ", or --pid to list code objects" if name == "--runtime" else ""
        raise click.UsageError(
            f"{name} needs a command to launch, as in {name} ... -- ./app{other}"
        )
    from tracer.runtime import Profile, buffer
    from tracer.sources.runtime import Runtime

    try:
        profile = None
        if counters:
            names = re.findall(r"[^,\s]+", ",".join(counters))
            profile = Profile(names, kernels=kernels, dispatches=dispatches)
        sized = {} if size is None else {"buffer_bytes": size}
        plan.sources.append(Runtime(activity=activity, profile=profile, **sized))
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    if plan.target == "command":
        buffer.load_shim()  # if it is missing, say that and nothing else
