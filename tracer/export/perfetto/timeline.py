"""Batches, drawn as one timeline of slices, instants, flows and counters."""

from collections.abc import Callable, Collection, Iterable
from itertools import count

from tracer import records
from tracer.export.perfetto import slices
from tracer.export.perfetto.canvas import Canvas, Names
from tracer.export.perfetto.counters import Counters
from tracer.export.perfetto.packets import Packets
from tracer.export.perfetto.shapes import HIDDEN
from tracer.export.perfetto.tracks import Tree
from tracer.records import arrays, derived
from tracer.records.batch import Batch
from tracer.records.header import End, Header

MAX_NOTICES = 20  # of one trace


def write(
    batches: Iterable[Batch],
    output: Callable[[bytes], object],
    *,
    wall_clock: bool,
    kinds: Collection[str] = (),
    names: Names | None = None,
) -> None:
    """Draw paired batches, giving the bytes to `output` as they are made.

    Only the kinds named in `kinds` are drawn, or by default all that is worth drawing. A record
    is placed at its `unix_ns` with `wall_clock`, and otherwise at its `time_ns`.
    """
    packets = Packets(output)
    tree = Tree(packets)
    names = names or Names()
    numbers = count()
    drawings: dict[Header, _Drawing] = {}
    for batch in batches:
        header = batch.header
        if header not in drawings:
            offset_ns = header.unix_ns(0) if wall_clock else None
            canvas = Canvas(
                packets, tree, names, header, number=next(numbers), offset_ns=offset_ns or 0
            )
            drawings[header] = _Drawing(canvas, kinds)
        names.add(batch)
        drawings[header].add(batch)
        if batch.end:
            drawings.pop(header).finish(batch.end)
    packets.flush()


class _Drawing:
    """The drawing of one trace that has not ended yet."""

    def __init__(self, canvas: Canvas, kinds: Collection[str]) -> None:
        self.canvas = canvas
        self._kinds = kinds
        self._counters = Counters(canvas)
        self._notices: dict[str, None] = {}

    def add(self, batch: Batch) -> None:
        for notice in batch.records(records.Notice):
            if len(self._notices) < MAX_NOTICES:
                self._notices[notice.text] = None
        for kind, table in batch.tables.items():
            is_wanted = kind.kind in self._kinds if self._kinds else kind not in HIDDEN
            if not is_wanted:
                continue
            if kind is derived.ProcessStall and not self._kinds:
                # Without a cause, it would only repeat the stalls that each GPU's row has.
                table = table.where((~arrays.missing(table, "cause")).tobytes())
            if self._counters.draws(kind):
                self._counters.draw(table)
            else:
                slices.draw(self.canvas, table)

    def finish(self, end: End) -> None:
        header = self.canvas.header
        facts = {
            "trace_id": header.trace_id,
            "command": header.command,
            "kernel": header.kernel,
            "simulated": header.simulated,
            "notices": list(self._notices) or None,
        }
        if end.running:
            name = "still being recorded"
        elif end.complete:
            name = "end of trace"
        else:
            name = "trace cut short"
        self.canvas.draw_one(
            self.canvas.group(),
            "End of trace",
            category="trace",
            name=name,
            time_ns=end.time_ns,
            arguments=facts.items(),
        )
