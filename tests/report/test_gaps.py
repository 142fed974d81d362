"""What could not be seen is said, and the driver's own counters check our totals."""

import pytest

from support.recordings import GPU0, GPU1
from support.report import BASE, MIB, MS, PID, S, fault, move, process, report_on, stall
from tracer import records as r
from tracer.analysis import analyse
from tracer.analysis.report.figures import FIGURES

ALL = ["queue_evict", "fault_start", "migrate_start", "unmap", "reset_start"]


def driver(coverage="all", kinds=ALL):
    return {"settings": {"kfd": {"coverage": coverage, "kinds": kinds}}}


def reading(time_ns, evicted_ms, **values):
    return [
        r.ProcessCounters(time_ns=time_ns, pid=PID, gpu_id=gpu_id, evicted_ms=evicted_ms, **values)
        for gpu_id in (GPU0, GPU1)
    ]


@pytest.mark.parametrize(
    ("fields", "said", "stalled"),
    [
        ({"settings": {"kfd": None}, "gpus": ()}, "no AMD GPU was found", None),
        ({"settings": {"kfd": None}}, "the driver could not be read", None),
        (driver("device", ["reset_start"]), "without CAP_SYS_ADMIN", None),
        (driver(kinds=["fault_start", "migrate_start"]), "Stalls were not recorded", None),
        (driver(), "the driver reported no stall, fault or migration in 20 s", 0),
    ],
)
@pytest.mark.parametrize("target", [{}, {"target": "pid", "pid": PID}])
def test_an_empty_trace_explains_itself(fields, said, stalled, target):
    report = report_on([], **fields, **target)
    assert said in report.summary
    assert FIGURES["stalled"].read(report) == stalled
    assert [p.stalled_ns for p in report.processes] == [stalled] * bool(target)


def test_no_batches_at_all():
    assert analyse([]).processes == ()


def test_children_that_are_not_covered_are_not_called_healthy():
    events = [
        r.Notice(time_ns=0, topic="coverage", text="children are not covered"),
        *reading(S, 0),
    ]
    report = report_on(events, target="command", pid=7, **driver("process"))
    assert {p.pid: p.stalls for p in report.processes} == {7: 0, PID: None}
    assert "1 GPU process whose events were not traced" in report.summary
    assert [(spot.id, spot.pids) for spot in report.blind_spots] == [("uncovered-workers", (PID,))]


@pytest.mark.parametrize(
    ("lost", "said", "lower"),
    [
        ([r.Lost(time_ns=S, where="driver")], "Records may have been lost in the driver", True),
        ([r.Dropped(time_ns=S, pid=1, count=4)] * 2, "Lost 8 records in the driver", True),
        (
            [
                r.Dropped(time_ns=S, pid=1, count=4),
                r.Lost(time_ns=S, where="driver", gpu_id=1, kinds=("unmap",)),
            ],
            "Lost at least 4",
            True,
        ),
        (
            [r.Lost(time_ns=S, where="perf", count=2, kinds=("sample",))],
            "Lost 2 records in perf's",
            False,
        ),
    ],
)
def test_loss_is_told_and_makes_totals_lower_bounds(lost, said, lower):
    report = report_on(fault(0, BASE) + lost)
    assert report.notes[0].title.startswith(said)
    assert (report.complete, report.lower_bounds) == (True, lower)
    assert [p.pid for p in report.processes] == [PID]


def test_the_drivers_counters_agree():
    events = (
        process(start_ns=S) + stall(2 * S, 3 * S) + move(S, BASE, 2 * MIB, "prefetch", to="gpu")
    )
    events += reading(6 * S, 3004, faults=9, pages_in=128, pages_out=0) + stall(9 * S, 5 * S)
    report = report_on(events)
    found = report.processes[0].driver
    assert (found.stalled_ns, found.faults, found.bytes_to_gpu) == (3004 * MS, 18, MIB)
    assert (found.agrees, report.lower_bounds) == (True, False)


@pytest.mark.parametrize(
    ("readings", "lower"),
    [
        (reading(9 * S, 7000), True),
        (reading(9 * S, 3000, pages_in=1), True),
        (reading(S, 0) + reading(9 * S, 900), False),
    ],
)
def test_the_drivers_counters_disagree(readings, lower):
    report = report_on(process(start_ns=S) + stall(2 * S, 3 * S) + readings)
    assert (report.processes[0].driver.agrees, report.lower_bounds) == (False, lower)
    assert ("driver-counted-more" in [note.id for note in report.notes]) == lower


def test_without_root_the_counters_give_the_answer_and_leave_out_earlier_stalls():
    events = process(time_ns=S) + reading(S, 50_000) + reading(9 * S, 54_000)
    report = report_on(events, start_ns=S, target="pid", pid=PID, **driver("device", []))
    (found,) = report.processes
    assert (found.stalled_ns, found.driver.stalled_ns, found.driver.agrees) == (None, 4 * S, None)
    assert "python (pid 4242) was stopped for 4 s" in report.summary
    assert FIGURES["stalled"].read(report) == 4 * S
