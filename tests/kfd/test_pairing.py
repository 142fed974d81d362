import attrs
import pytest

from support.logs import S, decode, parse
from tracer import Batch, End, Header
from tracer import records as r
from tracer.kfd.pairing import Pairers
from tracer.kfd.spans import MAX_OPEN
from tracer.records.kfd import SPANS

pytestmark = pytest.mark.usefixtures("either_decoder")


def spans(*parts):
    """The spans of driver lines and records, which are the same in one batch as in many."""
    events = [e for part in parts for e in (decode(part) if isinstance(part, str) else [part])]
    results = []
    for groups in [events], [[event] for event in events]:
        pairers = Pairers()
        batches = [Batch(group) for group in groups] + [Batch(end=End(time_ns=None))]
        results.append([record for b in batches for out in pairers.feed(b) for record in out])
    assert results[0] == results[1]
    assert [record for record in results[0] if not isinstance(record, SPANS)] == events
    return [record for record in results[0] if isinstance(record, SPANS)]


def brief(found):
    return [(span.kind, span.time_ns, span.duration_ns, span.outcome) for span in found]


def test_a_put_off_restore_is_a_retry():
    assert spans(f"9 {S} -7 a 1", f"a {2 * S} -7 a R", f"a {9 * S} -7 a 0") == [
        r.Stall(
            time_ns=S,
            pid=7,
            gpu_id=10,
            triggers=("userptr",),
            retries=1,
            duration_ns=8 * S,
            outcome="complete",
        )
    ]


def test_evictions_nest():
    (stall,) = spans("9 1 -7 a 2", "9 2 -7 a 0", "9 3 -7 a 2", "a 4 -7 a", "a 5 -7 a", "a 9 -7 a")
    assert (stall.duration_ns, stall.triggers) == (8, ("ttm", "svm"))


def test_a_restore_with_no_eviction_leaves_the_depth_at_zero():
    found = spans("a 1 -7 a", "a 2 -7 a R", "9 3 -7 a 0", "a 5 -7 a")
    assert (brief(found), found[0].retries) == ([("stall", 3, 2, "complete")], 0)


def test_stalls_are_per_process_and_gpu():
    found = spans("9 1 -7 a 0", "9 2 -7 b 0", "9 3 -8 a 0", "a 9 -7 b")
    assert [(s.pid, s.gpu_id, s.outcome) for s in found] == [
        (7, 11, "complete"),
        (7, 10, "open"),
        (8, 10, "open"),
    ]


def test_a_span_has_the_fields_of_both_ends():
    migration, fault = spans(
        "7 1 -7 @5(a) W",
        "5 2 -7 @4(2) 0->a a:ffffffff 1",
        "6 5 -7 @4(2) 0->a 1 -12",
        "8 9 -7 @5(a) M",
    )
    assert attrs.astuple(fault) == (1, 7, 10, 5 * 4096, "write", "migrated", 8, "complete")
    assert attrs.astuple(migration) == (
        *(2, 7, 4 * 4096, 8192, 0, 10, "pagefault_gpu", 10, None, -12, 3, "complete"),
    )


def test_a_second_start_orphans_the_first():
    found = spans("7 1 -7 @5(a) R", "7 4 -7 @5(a) R", "8 6 -7 @5(a) U")
    assert brief(found) == [("page_fault", 1, None, "orphaned"), ("page_fault", 4, 2, "complete")]


@pytest.mark.parametrize("end", ["8 -8 @4(2) 0->a 1", "8 -7 @4(3) 0->a 1", "8 -7 @4(2) 0->a 0"])
def test_an_end_must_match_in_every_field(end):
    assert brief(spans("5 2 -7 @4(2) 0->a 0:0 1", f"6 {end}")) == [("migration", 2, None, "open")]


def test_an_exit_ends_what_began_before_it():
    exited = r.ProcessExit(time_ns=10, pid=7)
    found = spans("9 1 -7 a 0", "9 2 -8 a 0", "9 12 -7 b 0", exited)
    assert brief(found) == [
        ("stall", 1, 9, "exited"),
        ("stall", 2, None, "open"),
        ("stall", 12, None, "open"),
    ]


def test_a_loss_disturbs_only_its_gpu_and_kinds():
    lost = r.Lost(time_ns=5, where="driver", gpu_id=10, kinds=("fault_start", "fault_end"))
    starts = "7 1 -7 @5(a) R", "7 2 -7 @5(b) R", "9 3 -7 a 0"
    found = spans(*starts, lost, "8 6 -7 @5(a) U", "8 7 -7 @5(b) U", "a 8 -7 a")
    assert brief(found) == [
        ("page_fault", 1, None, "orphaned"),
        ("page_fault", 2, 5, "complete"),
        ("stall", 3, 5, "complete"),
    ]


def test_a_lost_restore_does_not_leave_the_process_stopped_for_good():
    found = spans("9 1 -7 a 0", "e 2 -7 1", "9 5 -7 a 0", "a 6 -7 a")
    assert brief(found) == [("stall", 1, None, "orphaned"), ("stall", 5, 1, "complete")]


def test_an_old_fault_is_given_up_but_a_stall_never_is():
    hour = 3600 * S
    found = spans("7 1 -7 @5(a) R", "9 2 -7 a 0", f"8 {hour} -7 @5(a) U", f"a {hour + 2} -7 a")
    assert brief(found) == [("page_fault", 1, None, "orphaned"), ("stall", 2, hour, "complete")]


def test_the_table_is_bounded():
    lines = b"".join(b"7 %d -7 @%x(a) R\n" % (n, n) for n in range(MAX_OPEN + 3))
    faults = [record for record in parse(lines, spans=True)[0] if record.kind == "page_fault"]
    assert [fault.outcome for fault in faults] == ["orphaned"] * 3 + ["open"] * MAX_OPEN
    assert [fault.time_ns for fault in faults] == list(range(MAX_OPEN + 3))


def test_two_traces_never_pair_with_each_other():
    pairers, (evict, restore) = Pairers(), decode("9 1 -7 a 0\na 2 -7 a")
    out = pairers.feed(Batch([evict], header=Header())) + pairers.feed(
        Batch([restore], header=Header())
    )
    assert not any(batch.count(r.Stall) for batch in out)
    assert [stall.outcome for batch in pairers.finish() for stall in batch] == ["open"]
