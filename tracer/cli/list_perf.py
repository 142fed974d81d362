"""The perf part of `list`, which is in `tracer.doctor.inventory.perf`."""

from tracer.doctor.inventory import perf

describe = perf.find_events


def lines(events: perf.Events, *, everything: bool) -> list[str]:
    return list(perf.event_lines(events, everything=everything))
