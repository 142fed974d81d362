"""A report as one HTML page, with no script and nothing to fetch."""

from collections.abc import Iterator
from importlib import resources

import numpy as np

from tracer import records
from tracer.analysis import wording
from tracer.analysis.findings.paging_rules import bounces
from tracer.analysis.processes import Life, Machine
from tracer.analysis.report.assembly import Assembly
from tracer.analysis.report.results import Finding, HostReport, ProcessReport, Report
from tracer.analysis.totals import host_memory
from tracer.analysis.totals.paging import TO_GPU, TO_HOST
from tracer.analysis.totals.state import State
from tracer.text import format_duration, format_size, plural
from tracer.views.report import grids, pictures, screen
from tracer.views.report.pictures import Lane, escape
from tracer.views.report.sections import Section, remarks, scope, sections
from tracer.views.report.spool import FAULT, KERNEL, Spool

MAX_HOSTS = 8
MAX_LANES = 16
MAX_PICTURES = 4
MAX_ROWS = 50
_CLOSE_UP_TRIPS = 12
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_MARKS = {
    records.ResetStart: "last reset",
    records.VmFault: "last VM fault",
    records.Throttle: "last throttle",
}
_KEY = {
    "on-gpu": "on a GPU",
    "on-host": "on the host",
    "to-gpu": "moving to a GPU",
    "to-host": "moving to the host",
    "both": "both ways, too fast to draw",
}


class _Addresses:
    """One process's picture, and a close-up if its ping-pong is too fast to see in that."""

    def __init__(
        self, life: Life, process: ProcessReport, assembly: Assembly, host: HostReport
    ) -> None:
        self._process, self._hot, self._origin = (
            process,
            assembly.ranges[life.index],
            host.start_ns or 0,
        )
        starts, ends = assembly.extents(life)
        self._faults = not len(starts)
        if self._faults:
            edges = sorted((hot.address, hot.address + hot.size_bytes) for hot in self._hot)
            starts, ends = np.array(edges, np.int64).T
        first, last = assembly.busy(life)
        margin = (last - first) // 50 + 1
        addresses = grids.choose_addresses(starts, ends, self._hot)
        self.grids = [
            grids.Residence(
                life.index,
                addresses,
                max(first - margin, self._origin),
                last + margin,
                faults=self._faults,
            )
        ]
        self._worst = worst = next((hot for hot in self._hot if bounces(hot)), None)
        if (
            worst
            and (period := (worst.last_ns - worst.first_ns) // worst.round_trips) * 60
            < last - first
        ):
            addresses = worst.address + np.arange(16) * (worst.size_bytes // 16)
            until = worst.first_ns + period * min(_CLOSE_UP_TRIPS, worst.round_trips)
            self.grids.append(
                grids.Residence(life.index, addresses, worst.first_ns, until, faults=False)
            )

    def html(self, *, with_host: bool) -> Iterator[str]:
        yield f"<h3>{escape(wording.who(self._process, with_host=with_host))}</h3>"
        key = {"fault": "GPU page faults"} if self._faults else _KEY
        entries = (f'<span><i class="{style}"></i>{text}</span>' for style, text in key.items())
        yield f'<p class="key">{"".join(entries)}</p>'
        yield pictures.addresses(self.grids[0], self._hot, self._origin)
        for close_up in self.grids[1:]:
            assert self._worst is not None
            place = escape(wording.place(self._worst))
            yield f'<p class="faint">Close up: the first round trips of {place}</p>'
            yield pictures.addresses(close_up, [], self._origin)


def render(report: Report, state: State, assembly: Assembly, spool: Spool) -> str:
    members = list(zip(assembly.lives, report.processes, strict=True))
    hosts = dict(zip(assembly.machines, report.hosts, strict=True))
    worst_first = dict.fromkeys(
        [
            *(m for m in hosts if state.hosts[m].incidents.last),
            *(life.machine for life in assembly.lives),
            *hosts,
        ]
    )
    rates = {}
    for machine in list(worst_first)[:MAX_HOSTS]:
        start = hosts[machine].start_ns or 0
        end = max(trace.end_ns for trace in state.hosts[machine].traces)
        rates[machine] = grids.Rates(
            start, end, [life.index for life in assembly.lives if life.machine is machine]
        )
    paged = [member for member in members if assembly.ranges.get(member[0].index)]
    paged.sort(key=lambda member: -assembly.ranges[member[0].index][0].round_trips)
    drawn = [
        _Addresses(life, process, assembly, hosts[life.machine])
        for life, process in paged[:MAX_PICTURES]
    ]
    for rows in spool:
        for grid in rates.values():
            grid.add(rows)
        for residence in (grid for picture in drawn for grid in picture.grids):
            residence.add(rows)
    body = [*_answer(report), "<h2>Timeline</h2>"]
    for machine, grid in rates.items():
        body += [f"<h3>{escape(hosts[machine].host or 'A log')}</h3>"] * (len(hosts) > 1)
        body.append(_timeline(machine, grid, members, state, assembly))
    body += _left_out(len(hosts) - len(rates), "host", "hosts")
    body.append(
        '<h2>Addresses by time</h2><p class="faint">Stripes along a row are ping-pong. Gaps in the '
        "address space are closed, and ranges that came back are enlarged.</p>"
        if drawn
        else '<h2>Addresses by time</h2><p class="faint">No migration or page fault was seen.</p>'
    )
    for picture in drawn:
        body += picture.html(with_host=len(hosts) > 1)
    body += _left_out(len(paged) - len(drawn), "process", "processes")
    body += _details(report)
    style = resources.files(__package__).joinpath("page.css").read_text()
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">\n'
        '<meta name="viewport" content="width=device-width"><link rel="icon" href="data:,">\n'
        f"<title>kfd-tracer: {escape(wording.shorten(scope(report), 100))}</title>\n"
        f"<style>{style}</style></head><body>\n" + "\n".join(body) + "\n</body></html>\n"
    )


def _answer(report: Report) -> Iterator[str]:
    yield f'<p class="faint">kfd-tracer: {escape(wording.shorten(scope(report), 300))}</p>'
    yield f"<h1>{screen.SIMULATED * report.simulated}{escape(report.summary)}</h1>"
    if report.lower_bounds:
        yield f'<p class="alarm">{screen.LOWER_BOUNDS}</p>'
    for number, finding in enumerate(report.findings[:MAX_ROWS]):
        yield _finding(finding, titled=number > 0)
    yield from _left_out(len(report.findings) - MAX_ROWS, "finding", "findings")


def _finding(finding: Finding, *, titled: bool) -> str:
    log = "\n".join(map(escape, finding.kernel_log))
    return (
        f'<section class="finding"><code>{finding.id}</code>'
        + f"<h3>{escape(finding.title)}.</h3>" * titled
        + f"<p><b>Evidence.</b> {escape(finding.evidence)}</p>"
        + (log and f"<pre>{log}</pre>")
        + f"<p><b>Advice.</b> {escape(finding.advice)}</p></section>"
    )


def _timeline(
    machine: Machine,
    rates: grids.Rates,
    members: list[tuple[Life, ProcessReport]],
    state: State,
    assembly: Assembly,
) -> str:
    axis, host = rates.axis, state.hosts[machine]
    ours = [
        (life, process)
        for life, process in members
        if life.machine is machine and process.longest_stalls
    ]
    stalls = [(f"{p.pid} {p.name or ''}", assembly.episodes(life)) for life, p in ours[:MAX_LANES]]
    per_second = (rates.totals * axis.count * 1e9 / axis.length_ns).tolist()
    lanes = [
        Lane("Kernels running", "kernel", per_second[KERNEL], lambda ns: f"{ns / 1e9:.2g} at once"),
        Lane(
            "GPU page faults",
            "fault",
            per_second[FAULT],
            lambda n: f"{n:,.0f}/s" if n >= 10 else f"{n:.2g}/s",
        ),
        Lane(
            "Migrated to GPUs", "to-gpu", per_second[TO_GPU], lambda size: f"{format_size(size)}/s"
        ),
        Lane(
            "Migrated to the host",
            "to-host",
            per_second[TO_HOST],
            lambda size: f"{format_size(size)}/s",
        ),
    ]
    if len(host.memory):
        readings, edges = host.memory.matrix(), axis.edges()
        moments = np.maximum.accumulate(readings[:, :2].ravel())
        for label, name in (
            ("Host: pages moved", "pgmigrate_success"),
            ("Host: pages reclaimed", "pgsteal"),
            ("Host: NUMA scans", "numa_pte_updates"),
        ):
            rises = readings[:, 2 + host_memory.NAMES.index(name)]
            totals = np.column_stack([rises.cumsum() - rises, rises.cumsum()]).ravel()
            rate = np.diff(np.interp(edges, moments, totals)) * axis.count * 1e9 / axis.length_ns
            lanes.append(Lane(label, "host", rate.tolist(), lambda pages: f"{pages:,.0f}/s"))
    last = {label: host.incidents.last.get(kind) for kind, label in _MARKS.items()}
    marks = [
        (label, found.event.time_ns)
        for label, found in last.items()
        if found and found.event.time_ns is not None
    ]
    more = _left_out(len(ours) - len(stalls), "stalled process", "stalled processes")
    if not stalls and not marks and not any(any(lane.values) for lane in lanes):
        more = [f'<p class="faint">Nothing was seen in {format_duration(axis.length_ns)}.</p>']
    return pictures.timeline(axis, stalls, lanes, marks) + "".join(more)


def _left_out(count: int, noun: str, nouns: str) -> list[str]:
    more = plural(count, f"more {noun}", f"more {nouns}")
    text = f"Not shown: {more}. Narrow the report with --pid or --job."
    return [f'<p class="faint">{text}</p>'] if count > 0 else []


def _details(report: Report) -> Iterator[str]:
    yield "<h2>Totals</h2>"
    yield from map(_table, sections(report, MAX_ROWS))
    for label, text in remarks(report, MAX_ROWS):
        yield f"<p><b>{escape(label)}.</b> {escape(text)}</p>"
    yield f'<p class="faint">{screen.REQUESTED} What nobody measured is "?".</p>'
    yield from ["<h2>Lost, or not seen</h2>"] * bool(report.notes)
    for note in report.notes:
        rest = escape(f"{note.evidence} {note.advice}")
        yield f"<p><b>{escape(note.title.rstrip('.'))}.</b> {rest}</p>"


def _table(section: Section) -> str:
    def row(tag: str, cells: list[str]) -> str:
        styles = ["number" if align == ">" else "name" for align in section.align] + ["remark"]
        pairs = zip(styles, [*cells, ""], strict=False)
        parts = (f'<{tag} class="{style}">{escape(cell)}</{tag}>' for style, cell in pairs)
        return f"<tr>{''.join(parts)}</tr>"

    rows = [row("th", section.headings), *(row("td", cells) for cells in section.rows)]
    more = f'<tr><td class="remark">and {section.more:,} more</td></tr>' if section.more else ""
    return f'<div class="scroll"><table>{"".join(rows)}{more}</table></div>'
