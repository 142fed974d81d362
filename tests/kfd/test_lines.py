"""Every event id, in every driver generation's spelling."""

import json

import attrs
import pytest

from support import injected, shared_data
from support.logs import CAPTURES, decode
from tracer import Batch
from tracer import records as r
from tracer.export import jsonl

pytestmark = pytest.mark.usefixtures("either_decoder")


@pytest.mark.parametrize("kernel", ["6.1", "6.12"])
def test_captures_from_real_kernels_give_what_was_injected(kernel):
    events = json.loads((CAPTURES / f"linux-{kernel}.json").read_text())["events"]
    records = decode((CAPTURES / f"linux-{kernel}.raw").read_bytes())
    for event, record in zip(events, records, strict=True):
        got = json.loads(jsonl.encode(Batch([record]), merged=False))
        wanted = injected.expected(event["event"], event["arguments"], event["read_from_gpu_id"])
        if "pid" in wanted:
            low, high = event["boottime_ns_between"]
            assert low <= record.time_ns <= high
        else:
            wanted["gpu_id"] = None  # a log does not say which descriptor a line came from
        assert {name: got[name] for name in wanted} == wanted


def test_rocprofiler_vectors():
    names = {"timestamp": "time_ns", "start_address": "address", "error_code": "error"}
    spellings = {
        "MIGRATE_PAGEFAULT_GPU": ("migrate_start", "trigger", "pagefault_gpu"),
        "MIGRATE_END": ("migrate_end", "trigger", "pagefault_gpu"),
        "READ_FAULT": ("fault_start", "access", "read"),
        "PAGE_UPDATED": ("fault_end", "resolution", "updated"),
        "PAGE_MIGRATED": ("fault_end", "resolution", "migrated"),
        "USERPTR": ("queue_evict", "trigger", "userptr"),
        "SUSPEND": ("queue_evict", "trigger", "suspend"),
        "RESTORE": ("queue_restore", "rescheduled", False),
        "RESCHEDULED": ("queue_restore", "rescheduled", True),
        "EVICT_TTM": ("unmap", "trigger", "unmap_from_cpu"),  # labelled with an equal constant
        "DROPPED_EVENTS": ("dropped", "count", 5),
    }
    vectors = shared_data("rocprofiler-sdk-vectors.jsonl").read_text().splitlines()
    assert len(vectors) == 11
    for vector in map(json.loads, vectors):
        (record,), wanted = decode(vector["line"]), vector["expected"]
        operation, _ = wanted.pop("operation"), wanted.pop("kind")
        ((kind, name, value),) = [v for end, v in spellings.items() if operation.endswith(end)]
        assert (record.kind, getattr(record, name)) == (kind, value)
        if "end_address" in wanted:
            assert record.address + record.size_bytes == wanted.pop("end_address")
        for key, value in wanted.items():
            name = names.get(key, key.replace("agent_id", "gpu_id").replace("agent", "gpu_id"))
            assert getattr(record, name, 0) == value  # it writes 0 for what the line lacks


@pytest.mark.parametrize(
    ("ending", "rescheduled"), [("", False), (" \0", False), (" 0", False), (" R", True)]
)
def test_a_restore_has_four_spellings(ending, rescheduled):
    assert decode(f"a 5 -7 d298{ending}\n8 6 -7 @1(d298) M\n")[0] == r.QueueRestore(
        time_ns=5, pid=7, gpu_id=0xD298, rescheduled=rescheduled
    )


@pytest.mark.parametrize(("ending", "error"), [("", None), (" 0", 0), (" -12", -12)])
def test_a_missing_error_is_unknown_and_not_the_next_lines_id(ending, error):
    assert decode(f"6 5 -7 @1(2) 0->a 1{ending}\n8 6 -7 @1(a) M\n")[0].error == error


def test_pages_become_bytes_at_the_given_size():
    (unmap,) = decode("b 5 -7 @10(2) a 1", page_size=65536)
    assert (unmap.address, unmap.size_bytes) == (0x100000, 131072)


def test_an_unknown_trigger_is_kept():
    lines = "9 1 -7 a 17\n5 2 -7 @1(1) 0->a 0:0 4\nb 3 -7 @1(1) a 3\n2 1000:1"
    evict, start, unmap, throttle = decode(lines)
    assert [each.trigger for each in (evict, start, unmap)] == [
        "unknown_17",
        "unknown_4",
        "unknown_3",
    ]
    assert throttle.reasons == ("unknown_12",)


@pytest.mark.parametrize(
    ("line", "record"),
    [
        ("c 1092 python3", r.ProcessStart(time_ns=None, gpu_id=None, tid=4242, name="python3")),
        ("d 1092 a b:c", r.ProcessEnd(time_ns=None, gpu_id=None, tid=4242, name="a b:c")),
        ("c 1092 -12 3", r.ProcessStart(time_ns=None, gpu_id=None, tid=4242, name="-12 3")),
        ("c 123456789 -12 3", r.Dropped(time_ns=123456789, pid=12, count=3)),
        ("e 5 -12 3", r.Dropped(time_ns=5, pid=12, count=3)),
        (b"1 a:\xff:x", r.VmFault(time_ns=None, gpu_id=None, tid=10, name="\\xff:x")),
        ("1 0:", r.VmFault(time_ns=None, gpu_id=None, tid=0, name="")),
        ("3 a", r.ResetStart(time_ns=None, gpu_id=None, sequence=10, cause=None)),
        ("4 1 \n", r.ResetEnd(time_ns=None, gpu_id=None, sequence=1, cause=None)),
    ],
)
def test_lines_with_no_time(line, record):
    assert decode(line) == [record]


@pytest.mark.parametrize(
    "line",
    [
        "f 1 -2 3",
        "7 1 -2 @3(4) X",
        "7 1 -2 @3(4)",
        "9 1 -2147483648 a 1",
        "9 9223372036854775808 -1 a 1",
        "7 1 -2 @10000000000000(4) R",
        "9 1 -2 100000000 1",
        "9 1 -2 a 32768",
    ],
)
def test_a_line_that_we_cannot_decode_is_kept_and_the_stream_goes_on(line):
    first, unknown, last = decode(f"9 5 -7 a 1\n{line}\n9 6 -7 a 1\n")
    assert unknown == r.Unknown(time_ns=5, text=line)
    assert attrs.evolve(first, time_ns=6) == last
