"""The perf part of `list`: what can be counted and sampled here."""

import textwrap
from typing import Any

from tracer.errors import UnavailableError
from tracer.perf.access import check_access
from tracer.text import plural, printable

# Without --all, a longer block shows only its size.
SHORT = 24


def describe() -> dict[str, Any]:
    import attrs

    from tracer.perf import list_blocks, tracepoints

    try:
        names, refusal = tracepoints.names(), None
    except UnavailableError as error:
        names, refusal = None, str(error)
    return {
        "perf": {
            "access": check_access(),
            "blocks": [attrs.asdict(block) for block in list_blocks()],
            "tracepoints": names,
            "tracepoints_refusal": refusal,
        }
    }


def _wrapped(words: list[str]) -> list[str]:
    return textwrap.wrap(
        "  ".join(map(printable, words)),
        width=96,
        initial_indent="    ",
        subsequent_indent="    ",
        break_long_words=False,
        break_on_hyphens=False,
    )


def _block_lines(block: dict[str, Any], everything: bool) -> list[str]:
    facts = [plural(len(block["counters"]), "event")]
    if block["limit"]:
        facts.append(f"{block['limit']} at once")
    if block["machine_wide"]:
        facts.append("machine-wide")
    lines = [f"  {printable(block['name'])}: {', '.join(facts)}"]
    if everything or len(block["counters"]) <= SHORT:
        lines += _wrapped(block["counters"])
    else:
        lines[0] += " (--all shows them)"
    if everything and block["terms"]:
        lines += _wrapped(["terms:", *block["terms"]])
    return lines


def lines(described: dict[str, Any], *, everything: bool) -> list[str]:
    perf = described["perf"]
    found = ["perf events, for -e and --sample"]
    for block in perf["blocks"]:
        found += _block_lines(block, everything)
    if (names := perf["tracepoints"]) is None:
        found.append(f"  {printable(perf['tracepoints_refusal'])}")
    else:
        shown = [name for name in names if everything or name.startswith("amdgpu:")]
        more = "" if len(shown) == len(names) else " (--all shows them all)"
        found += [f"  tracepoints: {len(names):,}{more}", *_wrapped(shown)]
    reaches = {"user": "anything", "kernel": "kernel mode", "machine": "machine-wide events"}
    for reach, what in reaches.items():
        if refusal := perf["access"][reach]:
            found.append(f"  cannot count {what}: {refusal}")
            if reach == "user":
                break
    return found
