"""What the report says about steps, on constructed events."""

import pytest

from support.report import MS, PID, S, ids, process, report_on, stall
from tracer import records as r
from tracer.analysis.totals import marks


def mark(start, length, name="step", *, pid=PID, outcome="complete", **values):
    return r.Mark(
        time_ns=start,
        pid=pid,
        tid=pid,
        name=name,
        duration_ns=length,
        outcome=outcome,
        values=values,
    )


def steps(*, pid=PID, slow=(7,), count=20):
    """Steps of 100 ms from 1 s on. The `slow` ones take 1.6 s."""
    found, start = [], S
    for number in range(count):
        length = 1600 * MS if number in slow else 100 * MS
        found.append(mark(start, length, pid=pid, number=number))
        start += length
    return found


def finding(report, id_):
    (found,) = [each for each in report.findings if each.id == id_]
    return found


def test_the_stopped_rank_is_named_and_not_those_that_waited_for_it():
    events = stall(1750 * MS, 1500 * MS, pid=105)
    for rank in range(8):
        events += process(pid=100 + rank, rank=rank) + steps(pid=100 + rank)
    # Marks inside and around the step hold the same stall.
    events += [
        mark(1720 * MS, 1550 * MS, "backward", pid=105),
        mark(S, 3500 * MS, "epoch", pid=105),
    ]
    report = report_on(events)
    found = finding(report, "stalled-step")
    assert found.title == (
        "step 7 on rank 5 took 1.6 s against a usual 100 ms, and was stopped for 1.5 s of it"
    )
    assert "slow in 7 other processes too" in found.evidence
    assert "slow-step" not in ids(report)
    assert len(report.processes) == 8
    worst = report.to_dict()["processes"][0]["marks"]
    assert len(worst) == 20
    assert worst[0] == {
        "name": "step",
        "values": {"number": 7},
        "time_ns": 1700 * MS,
        "duration_ns": 1600 * MS,
        "stalled_ns": 1500 * MS,
        "usual_ns": 100 * MS,
    }
    assert [each["stalled_ns"] for each in worst] == [1500 * MS] * 3 + [0] * 17


def test_a_slow_step_that_was_not_stalled():
    report = report_on(process() + steps(slow=(7, 9)) + stall(15 * S, 2 * S))
    found = finding(report, "slow-step")
    assert found.title == (
        "step 7 in python (pid 4242) took 1.6 s against a usual 100 ms, but it was not stalled"
    )
    assert "Also slow: step 9" in found.evidence
    assert "stalled-step" not in ids(report)


@pytest.mark.parametrize(
    ("events", "header"),
    [([], {"settings": {"kfd": None}}), ([r.Lost(time_ns=2 * S, where="driver")], {})],
    ids=["no driver", "loss"],
)
def test_a_step_is_not_cleared_while_stalls_could_be_missed(events, header):
    report = report_on(steps() + events, **header)
    assert finding(report, "slow-step").title.endswith("but whether it was stopped is not known")


def test_even_steps_and_a_slow_first_one_are_no_finding():
    assert ids(report_on(steps(slow=(0,)))) == []


def test_only_the_part_of_a_stall_inside_a_mark_counts():
    report = report_on([mark(S, S), mark(2 * S, S), *stall(1900 * MS, 400 * MS)])
    assert [each.stalled_ns for each in report.processes[0].marks] == [300 * MS, 100 * MS]


def test_a_step_that_never_ended():
    events = [*steps(slow=(), count=5), mark(10 * S, None, outcome="open", number=5)]
    report = report_on(process() + events + stall(11 * S, None))
    assert finding(report, "stalled-step").title.endswith(
        "had not ended after 10 s against a usual 100 ms, and was stopped for 9 s of it"
    )


def test_ranges_with_the_number_in_their_name():
    numbered = [mark(m.time_ns, m.duration_ns, f"step {m.values['number']}") for m in steps()]
    assert finding(report_on(numbered), "slow-step").title.startswith("step 7 in pid 4242 took 1.6")
    layers = [mark(S + n * S, 900 * MS if n % 3 == 2 else MS, f"layer {n % 3}") for n in range(12)]
    assert ids(report_on(layers)) == []


def test_among_too_many_marks_the_slow_one_is_kept(monkeypatch):
    monkeypatch.setattr(marks, "MAX_MARKS", 50)
    events = [*steps(slow=(70,), count=400), mark(S, MS, "rare")]
    report = report_on(events, end=60 * S)
    assert "step 70 in pid 4242 took 1.6 s against a usual 100 ms" in report.summary
    assert "marks-thinned" in [note.id for note in report.notes]


def test_a_step_waits_for_the_worker_of_its_job_that_was_stopped():
    server = process(job="1") + steps()
    stopped = stall(1750 * MS, 1500 * MS, pid=6)
    found = finding(report_on(server + process("worker", pid=6, job="1") + stopped), "slow-step")
    assert found.title.endswith("worker (pid 6) of the same job was stopped for 1.5 s of that time")
    found = finding(report_on(server + process("worker", pid=6, job="2") + stopped), "slow-step")
    assert found.title.endswith("but it was not stalled")


def test_a_range_ends_when_its_process_dies():
    events = process() + steps(slow=(), count=5) + [mark(2 * S, None, outcome="open", number=5)]
    assert ids(report_on([*events, r.ProcessExit(time_ns=2 * S + 50 * MS, pid=PID)])) == []


def test_a_step_of_a_job_with_an_untraced_worker_may_have_been_stalled():
    worker = process("worker", pid=6, job="1", covered=False)
    worker.append(r.ProcessCounters(time_ns=S, pid=6, gpu_id=1, evicted_ms=0))
    launched = {"target": "command", "pid": PID, "settings": {"kfd": {"coverage": "process"}}}
    found = finding(report_on(process(job="1") + steps() + worker, **launched), "slow-step")
    assert found.title.endswith("whether it was stopped is not known")
