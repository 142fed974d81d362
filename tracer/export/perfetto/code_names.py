"""The arguments that name the code of a sample, as the report does."""

from tracer.export.perfetto.canvas import Canvas
from tracer.records.table import Table

MAX_FRAMES = 32  # of a stack that are named
# These differ from one sample to the next, so they are spelled here, for each.
SAMPLE_FIELDS = ("callchain", "fields")

_FIRST_CONTEXT_MARKER = 2**64 - 4095  # from here on, perf's "frames" say whose stack follows


def of_samples(canvas: Canvas, table: Table) -> list[bytes]:
    """Return each sample's function, file and line, its callers, and its SAMPLE_FIELDS."""
    symbols = canvas.names.symbols(canvas.names.machine(canvas.header))
    spelled = []
    for sample in table.records():
        arguments = {name: getattr(sample, name) for name in SAMPLE_FIELDS}
        if symbols and sample.ip is not None:
            place = symbols.locate(sample.pid, sample.ip, sample.time_ns)
            if place:
                arguments |= {"object": place.path, "function": place.function}
                arguments |= {"file": place.file, "line": place.line}
        if symbols and sample.callchain:
            frames = [frame for frame in sample.callchain if frame < _FIRST_CONTEXT_MARKER]
            returns = [frame for frame in frames[:MAX_FRAMES] if frame != sample.ip]
            callers = symbols.locate_stack(sample.pid, returns, sample.time_ns)
            arguments["callers"] = [str(caller or "unknown") for caller in callers] or None
        spelled.append(canvas.packets.arguments(arguments.items()))
    return spelled
