"""`diff` reports a fix only where the second trace could have shown the trouble."""

import attrs
import pytest

from support.recordings import GPU0
from support.report import PID, S, ping_pong, process, report_on, stall
from tracer import Gpu
from tracer import records as r
from tracer.views.report import comparison, screen

LAUNCHED = {"target": "command", "pid": 7, "settings": {"kfd": {"coverage": "process"}}}
ONLY_STALLS = {"settings": {"kfd": {"coverage": "all", "kinds": ["queue_evict", "queue_restore"]}}}
UNTRACED_WORKER = [
    *process("sh", pid=7),
    attrs.evolve(process()[0], covered=False),
    r.ProcessCounters(time_ns=S, pid=PID, gpu_id=GPU0, evicted_ms=0),
]


def text(lines):
    return " ".join(" ".join(line.text for line in lines).split())


@pytest.fixture(scope="module")
def stalled():
    return report_on(stall(S, 8 * S, retries=3))


def test_a_finding_is_gone_when_the_second_trace_saw_everything(stalled):
    compared = comparison.to_dict(stalled, report_on(process()))
    assert (compared["gone"], compared["unseen"]) == ([stalled.findings[0].id], [])
    assert "Time stalled fell from 8 s to 0" in compared["summary"]


@pytest.mark.parametrize(
    ("events", "header"),
    [
        (UNTRACED_WORKER, LAUNCHED),
        ([], LAUNCHED),
        ([], {"settings": {"kfd": None}}),
        (process(), {"settings": {"kfd": {"coverage": "device"}}}),
        (process(), {"settings": {"kfd": {"coverage": "all", "kinds": ["fault_start"]}}}),
    ],
)
def test_a_blind_second_trace_shows_no_fix(stalled, events, header):
    after = report_on(events, **header)
    compared = comparison.to_dict(stalled, after)
    assert (compared["gone"], compared["unseen"]) == ([], [stalled.findings[0].id])
    assert compared["after"]["blind_spots"]
    shown = text(comparison.lines(stalled, after, width=100))
    assert shown.startswith("Cannot tell") and after.blind_spots[0].reason in shown
    assert not any(words in shown for words in ("Gone", "fell", "-100%"))


def test_being_blind_in_the_same_way_both_times_is_no_excuse():
    before = report_on(stall(S, 8 * S, retries=3, pid=7) + UNTRACED_WORKER, **LAUNCHED)
    assert comparison.to_dict(before, report_on(UNTRACED_WORKER, **LAUNCHED))["gone"] == []


def test_events_that_the_finding_did_not_need_may_be_left_out():
    before = report_on(stall(S, 8 * S, retries=3), **ONLY_STALLS)
    after = report_on(process(), **ONLY_STALLS)
    assert comparison.to_dict(before, after)["gone"] == [before.findings[0].id]
    assert comparison.to_dict(report_on(ping_pong(S, 50)), after)["unseen"] == ["ping-pong"]


def test_a_gpu_that_cannot_report_a_fault_does_not_show_it_gone():
    before = report_on([r.VmFault(time_ns=S, gpu_id=GPU0, tid=PID, name="python")])
    gfx10 = (Gpu(gpu_id=GPU0, architecture="gfx1030"),)
    assert comparison.to_dict(before, report_on([]))["gone"] == ["vm-fault"]
    assert comparison.to_dict(before, report_on([], gpus=gfx10))["unseen"] == ["vm-fault"]


@pytest.mark.parametrize("events", [[], stall(S, 8 * S, retries=3, pid=7)])
def test_the_summary_after_a_recording_says_that_a_worker_was_not_traced(events):
    report = report_on(events + UNTRACED_WORKER, **LAUNCHED)
    assert "not traced" in text(screen.short(report, width=100))
    assert "not traced" in text(screen.fitted(report, width=80, height=22))


@pytest.mark.parametrize(
    ("events", "is_gone"),
    [
        ([r.Lost(time_ns=2 * S, where="read_error")], False),
        ([*stall(S, None), r.Lost(time_ns=2 * S, where="driver", kinds=("queue_restore",))], False),
        ([r.Lost(time_ns=2 * S, where="driver", kinds=("fault_start", "fault_end"))], True),
    ],
)
def test_loss_that_may_hide_a_stall_shows_no_fix(stalled, events, is_gone):
    compared = comparison.to_dict(stalled, report_on(process() + events))
    assert compared["gone" if is_gone else "unseen"] == [stalled.findings[0].id]
    assert ("fell" in compared["summary"]) == is_gone
