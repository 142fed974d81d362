"""The text in the cells of `top`'s tables."""

from typing import NamedTuple

from rich.cells import cell_len, set_cell_size

from tracer.analysis import cause_words
from tracer.analysis.live import LiveGpu, LiveProcess
from tracer.records.header import Gpu
from tracer.text import SECOND_NS, format_duration, plural, printable
from tracer.views.style import spell_in_ascii
from tracer.views.top.board import Row
from tracer.views.top.history import Figures

# Rates are taken over this many intervals.
WINDOW = 5
_BLOCKS, _ASCII_BLOCKS = "▁▂▃▄▅▆▇█", "_.:-=+*#"
_ROUNDING_ERROR = 1e-3  # a rate below this is drawn as none
_CHARACTERS_PER_CELL = 4  # at most, with combining marks; any more are not worth looking at


class Look(NamedTuple):
    """How a frame is drawn. With `is_summary`, it is about the whole trace."""

    width: int = 80
    height: int | None = None
    interval_ns: int = SECOND_NS
    is_summary: bool = False
    is_unicode: bool = True


class Rated(NamedTuple):
    """A row, and how fast its totals rise."""

    row: Row
    rates: Figures


def rate(row: Row, look: Look) -> Rated:
    """Return a row with its rates over the last few intervals or, in a summary, over all of it."""
    if look.is_summary:
        return Rated(row, row.figures.per_second(max(row.observed_ns, row.figures.stalled_ns)))
    since_ns = max(row.now_ns - WINDOW * look.interval_ns, row.history.start_ns)
    (rates,) = row.history.rates(since_ns, row.now_ns)
    return Rated(row, rates)


def fit(text: str, width: int, look: Look, *, right: bool = False) -> str:
    """Return any text, made harmless and exactly `width` cells wide."""
    text = printable(text[: _CHARACTERS_PER_CELL * width + 1])
    if not look.is_unicode:
        text = spell_in_ascii(text).encode("ascii", "backslashreplace").decode()
    spare = width - cell_len(text)
    if spare >= 0:
        return " " * spare + text if right else text + " " * spare
    if width == 0:
        return ""
    return set_cell_size(text, width - 1) + ("…" if look.is_unicode else "~")


def count(number: float) -> str:
    """Return a number in at most five cells, such as "1.2k"."""
    if 0 < number < 0.1:
        return "<0.1"
    for unit in "", "k", "M":
        if number < 999.5:
            return f"{number:.3g}{unit}"
        number /= 1000
    return f"{number:.3g}G"


def stall_sparkline(row: Row, look: Look, width: int) -> str:
    """Return the time stalled in each interval, where a full block is all of it."""
    return _blocks([step.stalled_ns for step in _steps(row, look, width)], SECOND_NS, look)


def traffic_sparkline(row: Row, look: Look, width: int) -> str:
    """Return the bytes moved, or else the faults, in each interval, against the row's own peak."""
    steps = _steps(row, look, width)
    values = [step.moved_bytes for step in steps]
    if not any(values):
        values = [step.faults for step in steps]
    return _blocks(values, max(values), look)


def _steps(row: Row, look: Look, width: int) -> list[Figures]:
    history = row.history
    if look.is_summary:
        return history.rates(history.start_ns, history.end_ns, width)
    return history.rates(row.now_ns - width * look.interval_ns, row.now_ns, width)


def _blocks(values: list[float], peak: float, look: Look) -> str:
    blocks = _BLOCKS if look.is_unicode else _ASCII_BLOCKS

    def block(value: float) -> str:
        if value <= _ROUNDING_ERROR:
            return " "
        return blocks[min(int(value / peak * len(blocks)), len(blocks) - 1)]

    return "".join(map(block, values))


def stalls(row: Row) -> str:
    """Return the number of stalls, which the driver's counters do not have."""
    return "?" if row.from_counters else count(row.subject.totals.stalls)


def time_stalled(row: Row) -> str:
    """Return the total time stalled. It is a lower bound if the end of a stall was lost."""
    text = format_duration(row.figures.stalled_ns) if row.figures.stalled_ns else "0"
    return f"≥{text}" if row.subject.totals.unmeasured_stalls else text


def state(row: Row, look: Look, width: int) -> str:
    """Return what is most worth knowing about a row now, in `width` cells if possible."""
    subject = row.subject
    if exit_time(row) is not None:
        return "exited"
    if subject.totals.stopped_ns is not None:
        return _stopped(row, subject.totals.stopped_ns, look, width)
    if isinstance(subject, LiveGpu):
        counts = {
            "reset": subject.resets,
            "VM fault": subject.vm_faults,
            "throttle": subject.throttles,
        }
        if any(counts.values()):
            return ", ".join(plural(number, noun) for noun, number in counts.items() if number)
    if row.from_counters:
        return "from counters"
    return "" if row.known else "not visible"


def _stopped(row: Row, stopped_ns: int, look: Look, width: int) -> str:
    # With one decimal, the text does not jump about as the time runs.
    length = format_duration(stopped_ns)
    if SECOND_NS // 10 <= stopped_ns < 99 * SECOND_NS:
        length = f"{stopped_ns / SECOND_NS:.1f} s"
    text = f"ended in {length} stall" if look.is_summary else f"stopped now for {length}"
    subject = row.subject
    reasons = [", ".join(subject.totals.triggers)]
    if isinstance(subject, LiveProcess) and subject.latest_cause:
        reasons.insert(0, cause_words.label(subject.latest_cause.cause))
    with_reasons = (f"{text} ({reason})" for reason in reasons)
    return next((longer for longer in with_reasons if len(longer) <= width), text)


def is_stopped(row: Row) -> bool:
    return row.subject.totals.stopped_ns is not None


def exit_time(row: Row) -> int | None:
    return row.subject.exit_ns if isinstance(row.subject, LiveProcess) else None


def number(row: Row) -> int:
    """Return a process's pid, or a GPU's id."""
    return row.subject.pid if isinstance(row.subject, LiveProcess) else row.subject.gpu_id


def name(row: Row) -> str:
    """Return a process's name, or a GPU's architecture and partition."""
    if isinstance(row.subject, LiveProcess):
        return row.subject.name or "?"
    gpu = _gpu(row.subject)
    model = gpu.architecture or gpu.name or "?"
    return model if gpu.partition is None else f"{model} part {gpu.partition}"


def rank(row: Row) -> str:
    subject = row.subject
    if isinstance(subject, LiveProcess) and subject.life.rank is not None:
        return str(subject.life.rank)
    return ""


def whereabouts(row: Row) -> str:
    """Return a process's job or container, or a GPU's PCI address."""
    if isinstance(row.subject, LiveGpu):
        return _gpu(row.subject).pci_address or ""
    life = row.subject.life
    return life.job or life.container or ""


def _gpu(subject: LiveGpu) -> Gpu:
    described = (gpu for gpu in subject.header.gpus if gpu.gpu_id == subject.gpu_id)
    return next(described, Gpu(gpu_id=subject.gpu_id))
