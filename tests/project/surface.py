"""Prints every public name, signature, option, JSON field, metric and finding id, one a line.

To add new ones to the promise:  python tests/project/surface.py >tests/data/surface.txt
"""

import inspect
import json
import re
import subprocess
import sys
import tempfile
import types
import typing
from pathlib import Path

import attrs
import click

import tracer
from tracer import cli
from tracer.recording.selection import LANDMARKS
from tracer.records import derived
from tracer.records.schema import KINDS, fields
from tracer.sinks.families import FAMILIES

ROOT = Path(__file__).resolve().parents[2]
SAMPLE = ROOT / "tests/data/format-1.msgpack"
# Shared between our own modules, and in no doc.
INTERNAL = {
    "Batch": "from_tables join with_tables with_origin only without where pieces size_bytes "
    "order tables is_paired pieces_within split",
    "Recording": "__init__ bytes_read total_bytes rereadable",
    "Live": "hosts processes open_stalls",
    "Report": "charts",
    "Feed": "__init__ target peers wait_for_room",
    **dict.fromkeys(["Trace", "Batches", "Subscription", "Listener", "TraceGuard"], "__init__"),
    **dict.fromkeys(["Nats", "Replay"], "relays"),
}
# Fields of results that only our own views read.
INTERNAL_FIELDS = {
    "json report.charts",
    "tracer.analysis.Snapshot.hosts.incidents",
    "tracer.analysis.Snapshot.processes.life",
}


def signature(name, function):
    yield f"{name}{' async' * inspect.iscoroutinefunction(function)}"
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.name not in ("self", "task_status"):
            place = "keyword" if parameter.kind is parameter.KEYWORD_ONLY else f"at {position}"
            default = "" if parameter.default is parameter.empty else f" = {parameter.default!r}"
            if " object at " in default or "Header(" in default or "NOTHING" in default:
                default = " optional"
            yield f"{name}({parameter.name}) {place}{default}"


def describe(name, thing):
    if isinstance(thing, types.ModuleType):
        for member in thing.__all__:
            yield from describe(f"{name}.{member}", getattr(thing, member))
    elif not inspect.isclass(thing):
        yield from signature(name, thing)
    else:
        yield name
        hidden = INTERNAL.get(thing.__name__, "").split()
        ours = [base for base in thing.__mro__ if base.__module__.startswith("tracer")]
        assigned = re.findall(r"self\.(\w+)(?::[^=\n]+)? = ", "".join(map(inspect.getsource, ours)))
        for member in {*assigned, *(m for base in ours for m in vars(base))}.difference(hidden):
            if member == "__init__" or not member.startswith("_"):
                value = getattr(thing, member, None)
                yield from (
                    signature(f"{name}.{member}", value)
                    if inspect.isfunction(value)
                    else [f"{name}.{member}"]
                )


def result_fields(name, annotation):
    """The fields of a result, and of those inside it."""
    if annotation is tracer.Header or annotation in KINDS:  # listed under their own names
        return
    if attrs.has(annotation):
        hints = typing.get_type_hints(annotation, localns={"Charts": object})
        for field, inner in hints.items():
            if f"{name}.{field}" not in INTERNAL_FIELDS:
                yield f"{name}.{field}"
                yield from result_fields(f"{name}.{field}", inner)
    else:
        for argument in typing.get_args(annotation):
            yield from result_fields(name, argument)


def choices(parameter):
    """The words that an option takes. --around takes a time too, so it has no fixed list."""
    if "--around" in parameter.opts:
        return [parameter.type.convert(name, parameter, None) for name in LANDMARKS]
    return getattr(parameter.type, "choices", ())


def options():
    for name in cli.COMMANDS:
        yield f"kfd-tracer {name}"
        for parameter in cli.root.get_command(None, name).params:
            takes = "" if getattr(parameter, "is_flag", False) else " VALUE"
            if isinstance(parameter, click.Option):
                yield from (f"kfd-tracer {name} {option}{takes}" for option in parameter.opts)
            for choice in choices(parameter):
                yield f"kfd-tracer {name} {parameter.opts[-1]} {choice}"


def keys(*arguments, inside=()):
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "tracer", *arguments, "--json"]
        found = json.loads(subprocess.run(command, capture_output=True, cwd=folder).stdout)
    for key, value in found.items():
        yield f"json {arguments[0]}.{key}"
        if key in inside:
            first = value[0] if isinstance(value, list) else value
            yield from (f"json {arguments[0]}.{key}.{inner}" for inner in first)


def metrics():
    for family in FAMILIES:
        yield f"metric {family.name}"
        yield from (f"metric {family.name}{{{label}}}" for label in family.labels)


def finding_ids():
    """The ids of the findings and notes that have a place in the manual and in the code."""
    package = Path(tracer.__file__).parent
    sources = [*package.glob("analysis/**/*.py"), *package.glob("logs/*.py")]
    code = "".join(path.read_text() for path in sources)
    page = (ROOT / "docs/findings.md").read_text()
    for place in re.findall(r"^### .*|^\| `[^|]*", page, re.MULTILINE):
        yield from (f"finding {id_}" for id_ in re.findall(r"`(.+?)`", place) if f'"{id_}"' in code)


def surface():
    yield from describe("tracer", tracer)
    yield from options()
    yield from metrics()
    yield from finding_ids()
    for kind in (*KINDS, *derived.KINDS):
        for name, field in fields(kind).items():
            yield f"json {kind.kind}.{name}"
            yield from (f"json {kind.kind}.{name} {value}" for value in field.names)
    yield from result_fields("json report", tracer.analysis.Report)
    yield from result_fields("tracer.analysis.Snapshot", tracer.analysis.Snapshot)
    yield from keys("diff", SAMPLE, SAMPLE, inside=["before", "after", "figures"])
    yield from keys("doctor", inside=["checks"])
    yield from keys("list", inside=["perf", "gpu_counters"])


if __name__ == "__main__":
    print(*sorted(set(surface())), sep="\n")
