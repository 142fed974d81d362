"""The columns of `top`, and which of them a screen has room for."""

from collections.abc import Callable
from typing import NamedTuple

from rich.cells import cell_len, set_cell_size

from tracer.analysis.live import LiveGpu, LiveProcess
from tracer.text import format_duration, format_size, plural, printable
from tracer.views.top.board import Row
from tracer.views.top.history import Figures

# Rates are taken over this many intervals.
WINDOW = 5
MAX_SPARKLINE = 40
_BLOCKS, _ASCII_BLOCKS = "▁▂▃▄▅▆▇█", "_.:-=+*#"


class Look(NamedTuple):
    """How a frame is drawn. The last one, `is_summary`, is about the whole trace."""

    width: int = 80
    height: int | None = None
    interval_ns: int = 10**9
    is_summary: bool = False
    is_unicode: bool = True


def fit(text: str, width: int, look: Look, *, right: bool = False) -> str:
    """Any text, made harmless and exactly `width` cells wide."""
    text = printable(text[: 4 * width + 1])
    if not look.is_unicode:
        text = text.replace("µs", "us").encode("ascii", "backslashreplace").decode()
    if (spare := width - cell_len(text)) < 0:
        return set_cell_size(text, max(width - 1, 0)) + ("…" if look.is_unicode else "~")[:width]
    return " " * spare + text if right else text + " " * spare


def rate(row: Row, look: Look) -> Figures:
    history = row.history
    if look.is_summary:
        return history.rates(history.start_ns, history.end_ns)[0]
    return history.rates(max(row.now_ns - WINDOW * look.interval_ns, history.start_ns), row.now_ns)[
        0
    ]


def percent(share: float) -> str:
    return "<1%" if 0 < share < 0.005 else f"{min(share, 1):.0%}"


def count(number: float) -> str:
    for unit in "", "k", "M":
        if number < 999.5:
            return f"{number:.3g}{unit}" if number >= 0.1 or not number else "<0.1"
        number /= 1000
    return f"{number:.3g}G"


def _sparkline(row: Row, look: Look, width: int, *, of_stalls: bool) -> str:
    """Stalls are drawn against all of the time, and traffic against the row's own peak."""
    history = row.history
    start_ns, end_ns = row.now_ns - width * look.interval_ns, row.now_ns
    if look.is_summary:
        start_ns, end_ns = history.start_ns, history.end_ns
    rates = history.rates(start_ns, end_ns, width)
    if of_stalls:
        values, peak = [step.stalled_ns for step in rates], 1e9
    else:
        values = [step.bytes_to_gpu + step.bytes_to_host for step in rates]
        values = values if any(values) else [step.faults for step in rates]
        peak = max(values)
    blocks = _BLOCKS if look.is_unicode else _ASCII_BLOCKS
    return "".join(blocks[min(int(v / peak * 8), 7)] if v > 1e-3 else " " for v in values)


def _length(seconds: float) -> str:
    """In at most six cells."""
    if seconds < 0.1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 99.95:
        return f"{seconds:.1f} s"
    return f"{seconds:.0f} s" if seconds < 9999 else f"{seconds / 3600:.0f} h"


def state(row: Row, look: Look, width: int) -> str:
    subject, totals = row.subject, row.subject.totals
    if isinstance(subject, LiveProcess) and subject.exit_ns is not None:
        return "exited"
    if totals.stopped_ns is not None:
        length = _length(totals.stopped_ns / 1e9)
        text = f"ended in {length} stall" if look.is_summary else f"stopped now for {length}"
        why = f"{text} ({', '.join(totals.triggers)})"
        return why if len(why) <= width else text
    if isinstance(subject, LiveGpu):
        counts = {
            "reset": subject.resets,
            "VM fault": subject.vm_faults,
            "throttle": subject.throttles,
        }
        if any(counts.values()):
            return ", ".join(plural(number, noun) for noun, number in counts.items() if number)
    return "from counters" if row.from_counters else "" if row.known else "not visible"


def number(row: Row) -> int:
    return row.subject.pid if isinstance(row.subject, LiveProcess) else row.subject.gpu_id


def _name(row: Row) -> str:
    subject = row.subject
    if isinstance(subject, LiveProcess):
        return subject.name or "?"
    gpu = next((gpu for gpu in subject.header.gpus if gpu.gpu_id == subject.gpu_id), None)
    if gpu is None:
        return "?"
    name = gpu.architecture or gpu.name or "?"
    return name if gpu.partition is None else f"{name} part {gpu.partition}"


def _belonging(row: Row) -> str:
    subject = row.subject
    if isinstance(subject, LiveGpu):
        addresses = (gpu.pci_address for gpu in subject.header.gpus if gpu.gpu_id == subject.gpu_id)
        return next(addresses, None) or ""
    if (who := subject.description) is None:
        return ""
    job = "/".join(str(part) for part in (who.job, who.rank) if part is not None)
    return job if who.job else f"rank {job}" if job else who.container or ""


class Column(NamedTuple):
    """`text` is given the row, its rates and the width. `needs` is what must have been measured."""

    title: str
    width: int
    rank: int  # the highest go first when room is short
    text: Callable[[Row, Figures, int], str]
    needs: str | None = None
    is_number: bool = True
    gpu_title: str | None = None


def _all_columns(look: Look, hosts: bool) -> list[Column]:
    def moved(title: str, rank: int, size: Callable[[Figures], float]) -> Column:
        return Column(
            title,
            max(len(title), 8),
            rank,
            lambda _, r, __: format_size(round(size(r))),
            "migrations",
        )

    def spark(title: str, rank: int, of_stalls: bool) -> Column:
        def text(row: Row, _: Figures, width: int) -> str:
            return _sparkline(row, look, width, of_stalls=of_stalls)

        return Column(title, 7, rank, text, is_number=False)

    def words(title: str, width: int, rank: int, text: Callable[[Row], str]) -> Column:
        return Column(title, width, rank, lambda row, *_: text(row), is_number=False)

    def stalls(row: Row, *_: object) -> str:
        return "?" if row.from_counters else count(row.subject.totals.stalls)

    def total(row: Row, *_: object) -> str:
        return format_duration(row.figures.stalled_ns) if row.figures.stalled_ns else "0"

    return [
        *([words("HOST", 10, 2, lambda row: row.subject.header.host or "?")] if hosts else []),
        Column("PID", 7, 0, lambda row, *_: str(number(row)), gpu_title="GPU"),
        words("NAME", 15, 3, _name),
        words("JOB", 12, 12, _belonging)._replace(gpu_title="PCI"),
        Column("STALLED", 7, 1, lambda _, rates, __: percent(rates.stalled_ns / 1e9), "stalls"),
        spark("HISTORY", 6, True),
        Column("STALLS", 6, 10, stalls, "stalls"),
        Column("IN ALL", 7, 8, total, "stalls"),
        Column("FAULTS/s", 8, 4, lambda _, rates, __: count(rates.faults), "faults"),
        moved("MOVED/s", 5, lambda rates: rates.bytes_to_gpu + rates.bytes_to_host),
        spark("TRAFFIC", 7, False),
        moved("TO GPU/s", 13, lambda rates: rates.bytes_to_gpu),
        moved("TO HOST/s", 13, lambda rates: rates.bytes_to_host),
        Column("VRAM", 8, 11, lambda row, *_: format_size(row.vram_bytes)),
        Column("STATE", 22, 2, lambda row, _, width: state(row, look, width), is_number=False),
    ]


def choose_columns(look: Look, *, hosts: bool) -> list[Column]:
    """Those that fit. Room to spare goes to a stall's triggers, and then to the sparklines."""
    columns = _all_columns(look, hosts)
    while (spare := look.width + 1 - sum(column.width + 1 for column in columns)) < 0:
        if not (last := max(column.rank for column in columns)):
            return columns
        columns = [column for column in columns if column.rank != last]
    for title, most in ("STATE", 33), ("HISTORY", MAX_SPARKLINE), ("TRAFFIC", MAX_SPARKLINE):
        for index, column in enumerate(columns):
            if column.title == title:
                more = min(spare // (2 if title == "HISTORY" else 1), most - column.width)
                columns[index], spare = column._replace(width=column.width + more), spare - more
    return columns


def heading(columns: list[Column], look: Look, *, of_gpus: bool) -> str:
    return " ".join(
        fit((of_gpus and c.gpu_title) or c.title, c.width, look, right=c.is_number) for c in columns
    )


def line(row: Row, rates: Figures, columns: list[Column], look: Look) -> str:
    return " ".join(
        fit(
            "?" if c.needs and c.needs not in row.known else c.text(row, rates, c.width),
            c.width,
            look,
            right=c.is_number,
        )
        for c in columns
    )
