"""One rule charges stalls to causes, in a stream and in the report, whichever comes first."""

from collections import Counter

import hypothesis
from hypothesis import strategies as st

from support.recordings import GPU0, GPU1
from support.report import MS, PID, US, S, process, report_on, stall
from tracer import records as r
from tracer.analysis import cause_matching
from tracer.analysis.cause_matching import CauseMatcher
from tracer.analysis.totals import stalls

# Each stall: the gap before it, its length, its cause or None, and how late the driver's line is.
HISTORIES = st.lists(
    st.tuples(
        st.sampled_from([MS, 40 * MS, 5 * S]),
        st.sampled_from([MS, 300 * MS, 4 * S]),
        st.sampled_from([None, "fork", "reclaim", "madvise"]),
        st.sampled_from([US, 150 * MS]),
    ),
    max_size=12,
)


def cause(time_ns, name, pid=PID):
    return r.StallCause(time_ns=time_ns, pid=pid, cause=name, culprit_pid=7)


def story(history):
    """Give each stall's start, length and cause, and the records of the causes."""
    truth, causes, now = [], [], 0
    for gap, length, name, lag in history:
        start = now + gap + lag
        if name:
            # A second eviction in mid-stall explains neither this stall nor the next.
            causes += [cause(start - lag, name), cause(start + length // 2, "ksm")]
        truth.append((start, length, name))
        now = start + length
    return truth, causes


@hypothesis.given(HISTORIES, st.randoms(use_true_random=False))
def test_a_stream_gives_each_stall_its_own_cause_in_any_order(history, chance):
    truth, causes = story(history)
    spans = [(*each, gpu_id) for each in truth for gpu_id in (GPU0, GPU1)]
    matcher, found = CauseMatcher(), {}
    matcher.add_cause(cause(0, "vram", pid=PID + 1))
    while spans or causes:
        if causes and (not spans or chance.random() < 0.5):
            record = causes.pop(0)
            found |= dict.fromkeys(matcher.add_cause(record), record.cause)
        else:
            span = start, length, _, gpu_id = spans.pop(0)
            if record := matcher.add_stall(PID, start, length, gpu_id=gpu_id, item=span):
                found[span] = record.cause
    found |= dict.fromkeys(matcher.give_up())
    assert found == {(*each, gpu_id): each[2] for each in truth for gpu_id in (GPU0, GPU1)}


def expected_totals(truth):
    totals = Counter()
    for _, length, name in truth:
        totals[name] += length
    del totals[None]
    return totals


@hypothesis.settings(max_examples=30)
@hypothesis.given(HISTORIES)
def test_the_report_charges_them_alike(history):
    truth, causes = story(history)
    events = [event for start, length, _ in truth for event in stall(start, length)]
    report = report_on(process() + events + causes, end=200 * S, piece=5)
    totals = {each.cause: each.stalled_ns for p in report.processes for each in p.causes}
    assert totals == expected_totals(truth)


def test_stalls_that_are_not_kept_one_by_one_are_still_charged(monkeypatch):
    monkeypatch.setattr(stalls, "MAX_STALLS", 16)
    truth, causes = story([(MS, (1 + n % 7) * MS, ("fork", None)[n % 2], US) for n in range(200)])
    events = [event for start, length, _ in truth for event in stall(start, length)]
    report = report_on(events + causes, end=2 * S)
    (total,) = report.processes[0].causes
    assert (total.stalls, total.stalled_ns) == (100, expected_totals(truth)["fork"])


def test_a_stall_whose_end_was_lost_keeps_its_cause_to_itself():
    lost = r.Lost(time_ns=S + 5 * MS, where="driver")
    events = [cause(S - US, "fork"), *stall(S, None), lost, *stall(S + 300 * MS, 200 * MS)]
    assert report_on(events).processes[0].causes == ()


def test_a_cause_with_no_victim_goes_by_time_and_yields_to_one_with():
    causes = [cause(S - US, "reclaim", pid=None), cause(5 * S - US, "reclaim", pid=None)]
    causes.append(cause(5 * S - 9 * US, "fork"))
    (report,) = report_on(stall(S, S) + stall(5 * S, 2 * S) + causes).processes
    assert [(c.cause, c.stalled_ns) for c in report.causes] == [("fork", 2 * S), ("reclaim", S)]


def test_the_matcher_forgets_the_oldest(monkeypatch):
    monkeypatch.setattr(cause_matching, "MAX_KEPT", 8)
    matcher = CauseMatcher()
    for pid in range(100):
        matcher.add_cause(cause(S, "fork", pid=pid))
        matcher.add_stall(1000 + pid, (pid + 1) * S, MS, item=pid)
    assert matcher.peek(0, S) is None
    assert matcher.peek(99, S).cause == "fork"
    assert matcher.give_up(10 * S) == []
    left = matcher.give_up()
    assert 99 in left
    assert len(left) <= 8
