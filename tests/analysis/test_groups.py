"""Reports by job, host, cause and day."""

import time

import pytest

from support.recordings import GPU0
from support.report import PID, S, paired, process, stall
from tracer import records as r
from tracer.analysis import analyse, registry
from tracer.analysis.findings.facts import each_process
from tracer.analysis.totals.fold import Fold

HOUR = 3600 * S
MIDNIGHT = 16 * HOUR  # the traces begin at 08:00 UTC on 2027-01-15


@pytest.fixture(autouse=True)
def utc():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "UTC")
        time.tzset()
        yield
    time.tzset()


def caused(start, length, cause, pid=PID):
    proof = r.StallCause(time_ns=start - 1000, pid=pid, cause=cause, culprit_pid=41)
    return [proof, *stall(start, length, pid=pid)]


def cluster():
    """Job 9001 runs on two nodes across midnight. A GPU is reset later, under job 9002."""
    first = process(job="9001") + caused(HOUR, 30 * S, "compaction")
    first += caused(MIDNIGHT - 10 * S, 40 * S, "reclaim")
    first += [r.ProcessExit(time_ns=20 * HOUR, pid=PID)]
    first += process(job="9002", time_ns=21 * HOUR, start_ns=21 * HOUR)
    first += [r.VmFault(time_ns=22 * HOUR, gpu_id=GPU0, tid=PID, name="python")]
    first += [r.ResetStart(time_ns=23 * HOUR, gpu_id=GPU0, sequence=1)]
    second = process(job="9001") + caused(HOUR, 20 * S, "compaction") + stall(2 * HOUR, S // 100)
    return (
        paired(first, end=48 * HOUR)
        + paired(second, end=48 * HOUR, host="node2")
        + paired([], end=HOUR, host="node3")
        + paired([], end=HOUR, host="node4", settings={"kfd": None})
    )


def rows(report):
    return [
        (g.key, g.stalled_ns and g.stalled_ns // S, g.stalls, g.resets, g.vm_faults)
        for g in report.groups
    ]


def test_by_job():
    report = analyse(cluster(), by="job")
    assert rows(report) == [("9001", 90, 4, 0, 0), ("9002", 0, 0, 1, 1)]
    worst = report.groups[0]
    assert worst.causes == {"compaction": 50 * S, "reclaim": 40 * S, "unexplained": S // 100}
    assert (worst.hosts, worst.processes, report.grouped_by) == (("node1", "node2"), 2, "job")
    assert report.summary.startswith(
        "Job 9001 lost most: 90 s, mostly to memory compaction. Then job 9002 (1 GPU reset and 1 "
        "VM fault). Host node1 lost most: 70 s, mostly to reclaim, with 1 GPU reset and 1 VM fault."
    )
    assert "No GPU events could be seen in some traces" in report.summary


def test_by_host():
    assert rows(analyse(cluster(), by="host")) == [
        ("node1", 70, 2, 1, 1),
        ("node2", 20, 2, 0, 0),
        ("node3", 0, 0, 0, 0),
        ("node4", None, None, None, None),
    ]


def test_by_cause():
    report = analyse(cluster(), by="cause")
    assert rows(report) == [
        ("compaction", 50, 2, None, None),
        ("reclaim", 40, 1, None, None),
        ("unexplained", 0, 1, None, None),
    ]
    assert report.summary.startswith("Most time was lost to memory compaction: 50 s.")


def test_a_likely_cause_is_called_likely():
    report = analyse(paired(stall(S, 5 * S, "ttm")), by="host")
    assert report.groups[0].causes == {"vram-oversubscribed": 5 * S}
    assert report.summary == "Host node1 lost most: 5 s, to lack of GPU memory (likely)."


def test_by_day_splits_a_stall_at_midnight():
    report = analyse(cluster(), by="day")
    assert rows(report) == [
        ("2027-01-15", 60, 4, 0, 0),
        ("2027-01-16", 30, 0, 1, 1),
        ("2027-01-17", 0, 0, 0, 0),
    ]
    assert report.groups[1].causes == {"reclaim": 30 * S}


def test_a_day_names_only_the_hosts_that_lost_time_on_it():
    batches = paired(stall(S, S), host="slow") + paired(process(), host="healthy")
    assert [day.hosts for day in analyse(batches, by="day").groups] == [("slow",)]


def test_by_day_counts_the_stalls_that_are_not_kept_one_by_one(monkeypatch):
    monkeypatch.setattr("tracer.analysis.totals.stalls.MAX_STALLS", 8)
    events = [event for hour in range(40) for event in stall(hour * HOUR, S)]
    assert rows(analyse(paired(events, end=40 * HOUR - S), by="day")) == [
        ("2027-01-16", 24, 24, 0, 0),
        ("2027-01-15", 16, 16, 0, 0),
    ]


def test_a_log_has_no_day_and_no_job():
    for by in "day", "job":
        report = analyse(paired(stall(S, S), start_unix_ns=None), by=by)
        assert rows(report) == [(None, 1, 1, 0, 0)]


def test_a_quiet_report_keeps_its_usual_summary():
    assert analyse(paired(process()), by="job").summary == analyse(paired(process())).summary


def test_an_unknown_grouping_is_refused():
    with pytest.raises(ValueError, match="job, host, cause, day"):
        analyse([], by="rank")


def test_a_new_finding_needs_only_its_fold_and_its_rule_listed(monkeypatch):
    class Frees(Fold):
        def __init__(self, state):
            super().__init__(state)
            self.owners = []

        def handlers(self):
            return {r.Free: lambda chunk: self.owners.extend(chunk.owners.tolist())}

        def listed(self):
            return self.owners

    def diagnose(case):
        if case.life.index in case.facts.fold(Frees).owners:
            yield case.finding("frees", "freed memory", "It did.", "Keep it.", S)

    monkeypatch.setattr(registry, "FOLDS", (*registry.FOLDS, Frees))
    monkeypatch.setattr(registry, "RULES", (*registry.RULES, each_process(diagnose)))
    events = [r.Free(time_ns=S, pid=pid, tid=pid, address=4096) for pid in range(1, 88)]
    (finding,) = analyse(paired(events)).findings
    assert (finding.title, len(finding.processes)) == ("pid 1 freed memory", 87)
    assert finding.cost_ns == 87 * S
