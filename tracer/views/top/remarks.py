"""The sentences around `top`'s tables: incidents, causes, and what the figures leave out."""

from collections.abc import Iterator, Sequence

from tracer.analysis import cause_words
from tracer.analysis.live import LiveProcess
from tracer.records.coverage import Coverage
from tracer.text import SECOND_NS, format_duration, plural
from tracer.views import phrases
from tracer.views.style import Line
from tracer.views.top import cells
from tracer.views.top.board import Board
from tracer.views.top.cells import Look, Rated

_MOST_COUNTERS = 3
_MOST_CAUSES = 3


def host_activity(board: Board, look: Look) -> list[Line]:
    """Return the counters of the host's memory management that rose fastest just now."""
    activity = board.activity
    if look.is_summary or len(board.headers) != 1 or not activity or not activity.vmstat:
        return []
    if board.newest_ns - (activity.time_ns or 0) >= 2 * max(look.interval_ns, SECOND_NS):
        return []
    seconds = max(activity.interval_ns, 1) / SECOND_NS
    fastest = sorted(activity.vmstat.items(), key=lambda pair: -pair[1])[:_MOST_COUNTERS]
    text = ", ".join(f"{name} {cells.count(rise / seconds)}/s" for name, rise in fastest)
    return [Line(f"host: {text}", "aside")]


def incidents(board: Board) -> list[Line]:
    """Return a line for each incident, the latest last."""
    found = []
    for host in board.hosts:
        where = f" {host.header.host}" if len(board.headers) > 1 else ""
        for incident in host.incidents:
            unix_ns = host.header.unix_ns(incident.time_ns)
            when = phrases.moment(unix_ns, incident.stamp, incident.time_ns)
            found.append(
                (unix_ns or 0, Line(f"{when}{where}  {phrases.incident(incident)}", "problem"))
            )
    return [line for _, line in sorted(found, key=lambda pair: pair[0])]


def causes(board: Board, processes: Sequence[Rated]) -> Iterator[Line]:
    """Yield who stopped the first few of `processes` for which the kernel has said."""
    subjects = (row.subject for row, _ in processes)
    explained = [s for s in subjects if isinstance(s, LiveProcess) and s.latest_cause]
    for process in explained[:_MOST_CAUSES]:
        cause = process.latest_cause
        assert cause is not None
        tense = "is" if process.totals.stopped_ns is not None else "was last"
        who = cause_words.culprit(process.name, process.pid)
        text = f"{who} {tense} stopped by {cause_words.describe(cause)}"
        site = board.sites.of(process.header, cause)
        if site:
            text += f", at {site}"
        if len(process.causes) > 1:
            costliest = sorted(process.causes.items(), key=lambda item: -item[1].stalled_ns)
            text += ". In all: " + ", ".join(
                f"{cause_words.label(name)} {format_duration(share.stalled_ns)}"
                for name, share in costliest[:_MOST_CAUSES]
            )
        yield Line(f"{text}.", "warning")


def caveats(board: Board) -> Iterator[Line]:
    """Yield what the figures may leave out."""
    if board.losses:
        gaps = plural(board.losses, "place")
        yield Line(f"Events may be missing in {gaps}, so the figures are lower bounds.")
    if board.forgotten:
        yield Line(f"{plural(board.forgotten, 'older process', 'older processes')} left out.")
    if any(row.from_counters for row in board.processes):
        yield Line("From counters: a stall shows only when it ends. Root sees it at once.")
    if (
        any(Coverage.of(header).may_miss_workers for header in board.headers.values())
        and board.gpus
    ):
        yield Line("Any workers that the command started were not traced.")


def why_empty(board: Board) -> str:
    """Return why a table has no rows."""
    if not board.headers:
        return "Nothing has arrived yet."
    scopes = {Coverage.of(header).scope for header in board.headers.values()}
    if scopes == {"none"} and all(header.target == "log" for header in board.headers.values()):
        return "A kernel log has no stalls, faults or migrations."
    if not board.gpus and scopes <= {"none", "device"}:
        return "No AMD GPU can be seen here: kfd-tracer doctor says why."
    return "No process has used a GPU so far."
