"""A report as Markdown for a public bug report, without private details."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import attrs

from tracer.analysis.report.results import Finding, HostReport, Report
from tracer.text import plural
from tracer.views.phrases import harmless
from tracer.views.report import background, stall_tables
from tracer.views.report.privacy import Scrubber
from tracer.views.report.subjects import Subjects
from tracer.views.report.table import Section

# With these limits, a report stays well within what a tracker takes in one comment.
MAX_FINDINGS = 10
MAX_INCIDENTS = 20
MAX_LOG_LINES = 80
MAX_ROWS = 5
MAX_NOTES = 10
_MAX_TEXT = 2000  # characters
# What Markdown could take for markup. An underscore inside a word is none.
_MARKUP = re.compile(r"[\\`*\[\]<>|~&$]|(?<![^\W_])_|_(?![^\W_])")
_NO_VERSIONS = (
    "The input gives no versions, so add the output of `uname -r` and your version of ROCm. A "
    "kernel log that starts at the boot has the kernel's, the driver's and the firmware's."
)
_CLOSING = (
    "Made by `kfd-tracer report --share`. HOST, USER, PATH, ARGUMENT and ID stand for host names, "
    "user names, private paths, the command's arguments, and jobs or containers."
)


def render(report: Report, files: Iterable[str] = ()) -> str:
    """Return the findings, the incidents, the versions and the log lines that matter.

    Host names, user names, private paths and the command's arguments are removed wherever they
    appear, and so are the names of the input `files`. Names of programs, functions and GPU kernels
    stay.
    """
    return "\n\n".join(_Document(report, files).blocks()) + "\n"


class _Document:
    """All text goes through `_clean`, ours included, because findings quote the outside."""

    def __init__(self, report: Report, files: Iterable[str]) -> None:
        # Jobs and containers are a site's own business, and say nothing about a bug.
        processes = tuple(attrs.evolve(p, job=None, container=None) for p in report.processes)
        self._report = attrs.evolve(report, processes=processes)
        self._scrub = Scrubber(report, files)

    def blocks(self) -> Iterator[str]:
        report = self._report
        yield f"## {self._text(background.labelled(report, report.summary))}"
        yield f"{self._text(background.scope(report, with_command=False))}."
        if report.lower_bounds:
            yield background.LOWER_BOUNDS
        yield from self._part("Findings", self._findings())
        yield from self._part("What happened, in order", self._incidents())
        yield from self._part("Versions", self._versions())
        yield from self._part("Totals", self._totals())
        yield from self._part("Kernel log", self._log())
        yield from self._part("Lost, or not seen", self._notes())
        yield _CLOSING

    def _part(self, heading: str, blocks: Iterable[str]) -> list[str]:
        filled = list(filter(None, blocks))
        return [f"### {heading}", *filled] if filled else []

    def _clean(self, text: str) -> str:
        # Cut last, so that no half of a private detail is left unrecognised.
        return harmless(self._scrub(text))[:_MAX_TEXT]

    def _text(self, text: str) -> str:
        return _MARKUP.sub(r"\\\g<0>", self._clean(text))

    def _list(self, items: Iterable[str]) -> str:
        return "\n".join(f"- {self._text(item)}" for item in items)

    def _findings(self) -> Iterator[str]:
        findings = self._report.findings
        for finding in findings[:MAX_FINDINGS]:
            proven = ", proven by the kernel" if finding.proven else ""
            yield f"**{self._text(finding.title)}.** (`{finding.id}`{proven})"
            yield self._list([f"Evidence: {finding.evidence}", f"Advice: {finding.advice}"])
        yield _more(len(findings) - MAX_FINDINGS, "finding")

    def _incidents(self) -> Iterator[str]:
        incidents = self._report.incidents
        with_host = background.has_several_hosts(self._report)
        yield self._list(
            f"{background.incident_time(incident)}: "
            f"{background.incident_text(incident, with_host=with_host)}"
            for incident in incidents[:MAX_INCIDENTS]
        )
        yield _more(len(incidents) - MAX_INCIDENTS, "incident")

    def _versions(self) -> Iterator[str]:
        hosts_by_list: dict[str, list[str]] = {}
        for host in self._report.hosts:
            items = [
                *_gpus(host),
                *(f"{label}: {text}" for label, text in background.software(host)),
            ]
            hosts_by_list.setdefault(self._list(items), []).append(host.host or "an unnamed host")
        for listed, hosts in list(hosts_by_list.items())[:MAX_ROWS]:
            if listed and len(hosts_by_list) > 1:
                yield f"On {self._text(background.some(hosts))}:"
            yield listed
        if not any(host.versions.kernel for host in self._report.hosts):
            yield _NO_VERSIONS

    def _totals(self) -> Iterator[str]:
        subjects = Subjects(self._report, fold_healthy=True)
        for make in stall_tables.processes, stall_tables.causes:
            yield from self._table(make(subjects, MAX_ROWS))

    def _table(self, section: Section) -> Iterator[str]:
        def line(cells: Sequence[str]) -> str:
            return f"| {' | '.join(map(self._text, cells))} |"

        titles = [heading.text for heading in section.headings]
        rules = ["--:" if heading.is_number else "---" for heading in section.headings]
        rows = [row.cells for row in section.rows]
        if any(row.remark for row in section.rows):
            titles.append("Remarks")
            rules.append("---")
            rows = [[*row.cells, row.remark] for row in section.rows]
        if rows:
            yield "\n".join(map(line, [titles, rules, *rows]))
        yield _more(section.more, "row")
        yield self._text(section.footer)

    def _log(self) -> Iterator[str]:
        report = self._report
        lines = [line for incident in report.incidents[:MAX_INCIDENTS] for line in incident.lines]
        of_incidents = set(lines)
        for finding in report.findings[:MAX_FINDINGS] + report.notes[:MAX_NOTES]:
            lines += (line for line in finding.kernel_log if line not in of_incidents)
        if lines:
            text = "\n".join(map(self._clean, lines[:MAX_LOG_LINES]))
            # No line can end a fence that is longer than any run of backticks in it.
            fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
            yield f"{fence}text\n{text}\n{fence}"
        yield _more(len(lines) - MAX_LOG_LINES, "line")

    def _notes(self) -> Iterator[str]:
        notes: Sequence[Finding] = self._report.notes
        yield self._list(f"{n.title.rstrip('.')}. {n.evidence}".strip() for n in notes[:MAX_NOTES])
        yield _more(len(notes) - MAX_NOTES, "note")


def _gpus(host: HostReport) -> Iterator[str]:
    """Yield the host's models of GPU. Their unique ids are serial numbers, and are left out."""
    models = Counter((gpu.architecture or gpu.name, gpu.device_id) for gpu in host.gpus)
    for (model, device_id), count in models.items():
        device = f" (PCI device {device_id:#06x})" if device_id else ""
        yield f"GPU: {count} x {model or 'unknown'}{device}"


def _more(count: int, noun: str) -> str:
    return f"And {plural(count, f'more {noun}')}." if count > 0 else ""
