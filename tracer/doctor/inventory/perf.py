"""The perf events that can be counted and sampled here."""

from collections.abc import Iterator

import attrs

from tracer.doctor.layout import name_lines
from tracer.errors import UnavailableError
from tracer.perf import tracepoints
from tracer.perf.access import check_access
from tracer.perf.blocks import Block, list_blocks
from tracer.text import plural, printable

_MOST_NAMES = 24  # without --all, a larger block shows only its size
_INDENT = 4
_REACHES = {"user": "anything", "kernel": "kernel mode", "machine": "machine-wide events"}


@attrs.frozen(kw_only=True)
class Events:
    """The fields are those of `list --json`. `access` has, for each reach, why it is refused."""

    access: dict[str, str | None]
    blocks: list[Block]
    tracepoints: list[str] | None
    tracepoints_refusal: str | None


def find_events() -> Events:
    """Return the kernel's counters and tracepoints, and whether this user may use them."""
    names = refusal = None
    try:
        names = tracepoints.names()
    except UnavailableError as error:
        refusal = str(error)
    return Events(
        access=check_access(), blocks=list_blocks(), tracepoints=names, tracepoints_refusal=refusal
    )


def event_lines(events: Events, *, everything: bool) -> Iterator[str]:
    yield "perf events, for -e and --sample"
    for block in events.blocks:
        yield from _block_lines(block, everything=everything)
    if events.tracepoints is None:
        yield f"  {printable(events.tracepoints_refusal or '')}"
    else:
        shown = [name for name in events.tracepoints if everything or name.startswith("amdgpu:")]
        hint = " (--all shows them all)" if len(shown) < len(events.tracepoints) else ""
        yield f"  tracepoints: {len(events.tracepoints):,}{hint}"
        yield from name_lines(shown, _INDENT)
    # Whoever may count nothing need not hear of the rest.
    for reach in ["user"] if events.access["user"] else _REACHES:
        if events.access[reach]:
            yield f"  cannot count {_REACHES[reach]}: {events.access[reach]}"


def _block_lines(block: Block, *, everything: bool) -> Iterator[str]:
    facts = [plural(len(block.counters), "event")]
    if block.limit:
        facts.append(f"{block.limit} at once")
    if block.machine_wide:
        facts.append("machine-wide")
    heading = f"  {printable(block.name)}: {', '.join(facts)}"
    if not everything and len(block.counters) > _MOST_NAMES:
        yield f"{heading} (--all shows them)"
        return
    yield heading
    yield from name_lines(block.counters, _INDENT)
    if everything and block.terms:
        yield from name_lines(["terms:", *block.terms], _INDENT)
