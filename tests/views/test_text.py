"""The report as text, from constructed events and logs."""

import re

import attrs
import pytest

import tracer
from support.recordings import GPU0
from support.report import BASE, MIB, MS, PID, S, paired, ping_pong, process, report_on, stall
from tracer import Gpu
from tracer import records as r
from tracer.analysis import analyse
from tracer.analysis.report.results import RangeAllocation, Site, Versions
from tracer.views.report import page, screen

HOUR, DAY = 3600 * S, 86_400 * S
GPUS = (Gpu(gpu_id=GPU0, pci_address="0000:0a:00.0"),)


def fitted(report, width=100, height=48):
    lines = screen.fitted(report, width=width, height=height)
    assert len(lines) <= height and all(len(line.text) <= width for line in lines)
    return "\n".join(line.text for line in lines)


def full(report):
    return "\n".join(line.text for line in screen.full(report, width=200))


def resets(count):
    return [r.ResetStart(time_ns=(n + 1) * HOUR, gpu_id=GPU0, sequence=n) for n in range(count)]


def eight_ranks(**fields):
    events = [e for n in range(8) for e in process(pid=100 + n, rank=n, **fields)]
    return events + stall(S, 2 * S, retries=1, pid=105)


def test_every_incident_has_its_date_and_pci_address():
    listed = re.compile(r"2027-01-\d\d \d\d:\d\d:00 \S+ +GPU 0000:0a:00.0 was reset")
    assert len(listed.findall(fitted(report_on(resets(3), gpus=GPUS, end=DAY)))) == 3
    many = report_on(resets(60), gpus=GPUS, end=3 * DAY)
    assert len(listed.findall(full(many))) == 60
    assert len(listed.findall(re.sub("<[^>]*>", " ", page.render(many)))) == 60
    small = fitted(many, 80, 22)
    shown = len(listed.findall(small))
    assert shown >= 2 and f"and {60 - shown} more, which --full lists" in small


def test_a_kernel_log_alone_has_no_empty_tables_and_no_spelled_tabs(tmp_path):
    start = "Jan 15 08:00:00 node1 kernel: amdgpu 0000:0a:00.0: amdgpu: "
    (tmp_path / "log").write_text(
        f"{start}[gfxhub] page fault (src_id:0 ring:24 vmid:8 pasid:32770)\n"
        f"{start}\t Faulty UTCL2 client ID: TCP (0x8)\n"
    )
    with tracer.read(tmp_path / "log") as log:
        report = analyse(log, charts=True)
    for text in fitted(report), full(report), page.render(report).partition("<body>")[2]:
        assert "Read from a log of node1" in text and "Jan 15 08:00:00" in text
        assert "Faulty UTCL2" in text
        assert not any(words in text for words in ("\\t", "Traced", "Stalled", "Totals"))


def test_versions_are_shown_once_for_the_hosts_that_share_them():
    report = analyse([b for n in range(6) for b in paired([], host=f"node{n}")])
    usual = Versions(kernel="6.12.9", firmware={"MES": "0x80"}, parameters={"cwsr_enable": "0"})
    versions = [usual] * 5 + [attrs.evolve(usual, kernel="6.1.0")]
    hosts = [attrs.evolve(h, versions=v) for h, v in zip(report.hosts, versions, strict=True)]
    text = full(attrs.evolve(report, hosts=tuple(hosts)))
    assert "on node0, node1, node2 and 2 more: kernel: 6.12.9; firmware: MES 0x80" in text
    assert "on node5: kernel: 6.1.0" in text and "parameters: cwsr_enable=0" in text


def test_healthy_workers_share_a_line_unless_all_is_asked_for():
    report = report_on(eight_ranks(job="9001"))
    text = fitted(report)
    assert re.search(r"Process +Rank +Stalled.*\n105 python +5 +2 s ", text) and "job 9001" in text
    assert "7 other processes (ranks 0-4, 6, 7) had no stall, page fault or migration." in text
    assert len(re.findall(r"^10\d python +\d ", full(report), re.M)) == 8


def test_workers_are_called_healthy_only_in_what_was_measured():
    settings = {"kfd": {"coverage": "all", "kinds": ["queue_evict", "queue_restore"]}}
    assert "(ranks 0-4, 6, 7) had no stall.\n" in fitted(
        report_on(eight_ranks(), settings=settings)
    )
    lossy = report_on([*eight_ranks(), r.Lost(time_ns=9 * S, where="driver")])
    assert "or migration that was seen." in fitted(lossy)


@pytest.mark.parametrize(("width", "has_container"), [(120, True), (60, False)])
def test_jobs_and_containers_get_columns_as_far_as_there_is_room(width, has_container):
    events = process(job="9001", container="c0ffee" * 9, rank=0) + stall(S, S)
    events += process(pid=7, job="9002") + stall(S, S, pid=7)
    text = fitted(report_on(events), width)
    assert re.search(r"4242 python +0 +9001 ", text)
    assert ("c0ffeec0ffee " in text) == has_container


def test_a_proven_cause_has_its_culprit_and_site():
    python = {"python_file": "/src/data.py", "python_function": "load", "python_line": 88}
    python |= {"user_stack": (1,), "user_files": ("/usr/bin/python3",)}
    python |= {"user_offsets": (1,), "user_build_ids": ("",)}
    cause = r.StallCause(time_ns=S, pid=PID, cause="fork", culprit_pid=PID, **python)
    report = report_on([*process(), cause, *stall(S, 4 * S)])
    text = fitted(report)
    assert "[proven]" in text and "Proven by the kernel</span>" in page.render(report)
    assert re.search(r"fork +4 s +1 +the process itself +called from load \(data.py:88\)", text)
    assert "proven" not in fitted(report_on([*process(), *stall(S, 4 * S, retries=2)]))


def test_only_steps_that_stand_out_get_a_row():
    who = {"pid": PID, "tid": PID, "name": "step", "outcome": "complete"}
    lengths = {7: 1600 * MS}
    steps = [
        r.Mark(time_ns=2 * n * S, duration_ns=lengths.get(n, 100 * MS), values={"number": n}, **who)
        for n in range(9)
    ]
    text = fitted(report_on([*steps, *stall(14 * S, 1500 * MS, retries=1)]))
    assert re.search(r"Slowest steps .*\nstep 7 +14 s +1.6 s +100 ms +1.5 s\n\n", text)


def test_a_hot_range_names_its_allocation_and_kernels():
    report = report_on(ping_pong(S, 50))
    site = Site(count=1, ip=1, object=None, function="main", file="/src/jacobi.hip", line=19)
    allocation = RangeAllocation(address=BASE, size_bytes=2 * MIB, memory="managed", sites=(site,))
    hot = attrs.evolve(report.ranges[0], allocation=allocation, kernels=("reduce",))
    assert "in 2 MiB of managed memory from main (jacobi.hip:19); pulled to the GPU by reduce" in (
        full(attrs.evolve(report, ranges=(hot,)))
    )


def test_a_week_has_dates_and_its_groups_come_first():
    batches = []
    for n in range(16):
        events = process(job=str(9000 + n)) + stall(3 * DAY, (n + 1) * 60 * S, retries=1)
        events += process(pid=7, job=str(8000 + n))
        batches += paired(events, host=f"node{n}", end=7 * DAY)
    assert re.search(r"Traced 7 d on 16 hosts(.*\n)+.* 2027-01-1\d \d\d:", fitted(analyse(batches)))
    report = analyse(batches, by="job")
    for text, least in (fitted(report), 16), (fitted(report, 80, 22), 4):
        rows = re.findall(r"^(90\d\d) +\d+ s ", text, re.M)
        assert text.startswith("Job 9015 lost most") and len(rows) >= least
        assert "16 other jobs had no stall." in text
        assert rows == sorted(rows, reverse=True)
    assert page.render(report).count('<td class="bar">') == 16
