"""A PyTorch trace finds its recording's host, clock and pid."""

import pytest

from support import exports as made
from support.exports import MS, START, UNIX, S
from support.torch_trace import PID, document, parse, step
from tracer import records
from tracer.recording.align import onto_recordings

BASE_NS = UNIX - 85 * 86400 * S
AT_US = (UNIX + 10 * S - BASE_NS) // 1000  # ten seconds into the recordings


def process(pid=PID, **facts):
    return records.Process(**{"time_ns": START, "pid": pid, "start_ns": START - pid} | facts)


def recording(host, *found, **changes):
    return made.trace(found, made.origin(host, boot_id=f"boot of {host}", **changes))


def align(*recordings, **facts):
    _, batches = parse(document(step(7, AT_US, 1000), base_ns=BASE_NS, **facts))
    moved = list(onto_recordings(batches, lambda: [b for each in recordings for b in each]))
    return moved, [record for batch in moved for record in batch]


def test_times_move_to_the_recordings_clock_and_its_description_is_kept():
    ours = process(name="train.py", job="9001")
    moved, (described, mark, call, kernel) = align(
        recording("a", ours), distributedInfo={"rank": 5}
    )
    assert {(batch.header.host, batch.header.boot_id) for batch in moved} == {("a", "boot of a")}
    assert (mark.time_ns, moved[-1].end.time_ns) == (START + 10 * S, START + 10 * S + MS)
    assert moved[0].header.unix_ns(mark.time_ns) == UNIX + 10 * S
    assert kernel.dispatch_ns == call.time_ns == mark.time_ns + 2000
    assert (described.name, described.job, described.rank) == ("train.py", "9001", 5)


GONE = records.ProcessExit(time_ns=START + S, pid=PID)
INSIDE = {"namespace_pid": PID}


@pytest.mark.parametrize(
    ("recordings", "facts", "host", "pid"),
    [
        ([recording("a")], {}, "a", PID),
        ([recording("a"), recording("b", process())], {}, "b", PID),
        ([recording("a", process()), recording("b", process())], {"host_name": "B.lan"}, "b", PID),
        ([recording("a", process(), GONE), recording("b", process())], {}, "b", PID),
        (
            [recording("a", process(start_ns=START + 20 * S)), recording("b", process())],
            {},
            "b",
            PID,
        ),
        ([recording("a", start_unix_ns=UNIX - 999 * S), recording("b")], {}, "b", PID),
        ([recording("a", process(70, **INSIDE))], {"host_name": "a-container"}, "a", 70),
        (
            [recording("a", process(70, rank=0, **INSIDE), process(71, rank=1, **INSIDE))],
            {"distributedInfo": {"rank": 1}},
            "a",
            71,
        ),
    ],
    ids=["alone", "pid", "name", "exited", "unborn", "time", "container", "rank"],
)
def test_each_clue_finds_the_place(recordings, facts, host, pid):
    moved, found = align(*recordings, **facts)
    assert {batch.header.host for batch in moved} == {host}
    assert {record.pid for record in found} == {pid}


@pytest.mark.parametrize(
    ("recordings", "facts", "reason"),
    [
        ([recording("a", start_unix_ns=UNIX + 11 * S)], {}, "a time that no recording here covers"),
        ([recording("a", process()), recording("b", process())], {}, "several recorded processes"),
        ([recording("a"), recording("b")], {}, "which no recording of that time has"),
        ([recording("a")], {"host_name": "b"}, "which no recording of that time has"),
    ],
)
def test_a_trace_is_never_placed_by_a_guess(recordings, facts, reason):
    moved, (notice, _, mark, *_) = align(*recordings, **facts)
    assert reason in notice.text
    assert {batch.header.boot_id for batch in moved} == {None}
    assert moved[0].header.unix_ns(mark.time_ns) == UNIX + 10 * S


def test_other_inputs_and_a_trace_by_itself_pass_unchanged():
    other = recording("a", process())
    assert list(onto_recordings(other, list)) == other
    assert [record.kind for record in align()[1]] == ["process", "mark", "api_call", "kernel"]
