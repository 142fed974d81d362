"""Reading a PyTorch profiler trace by itself."""

import gzip
import json
import tracemalloc
from collections import Counter

import pytest

from support import shared_data
from support.torch_trace import BASE_NS, PID, document, event, parse, step
from tracer import InputError, records
from tracer.logs import torch_json
from tracer.logs.torch_trace import TorchTrace, recognises

STEPS = [*step(0, 1000, 100), *step(1, 1100, 300)]


def found(data, *kinds, piece_bytes=1 << 16):
    return [record for batch in parse(data, piece_bytes)[1] for record in batch.records(*kinds)]


def test_the_real_trace_of_an_mi250():
    data = gzip.decompress(shared_data("pytorch-mi250-kineto.json.gz").read_bytes())
    assert recognises(data[:100])
    reader, batches = parse(data)
    assert (reader.complete, reader.problems) == (True, [])
    every = [record for batch in batches for record in batch]
    counts = {"kernel": 14, "copy": 2, "api_call": 21, "mark": 3, "process": 1}
    assert Counter(record.kind for record in every) == counts
    assert {record.pid for record in every} == {597913}
    assert [record.time_ns for record in every] == sorted(record.time_ns for record in every)

    first, optimizer, _ = found(data, records.Mark)
    assert (first.name, first.values, first.duration_ns) == ("ProfilerStep", {"number": 1}, 9288291)
    assert batches[0].header.unix_ns(first.time_ns) == 1735632360000000000 + 4203669603187439
    assert optimizer.name == "Optimizer.step#SGD.step"
    copy = found(data, records.Copy)[0]
    assert (copy.size_bytes, copy.src_gpu_id, copy.dst_gpu_id) == (2560, 0, None)
    kernels = {kernel.correlation_id: kernel for kernel in found(data, records.Kernel)}
    assert (kernels[118].grid, kernels[118].workgroup) == ((3 * 128, 1, 1), (128, 1, 1))
    assert kernels[121].grid == (512, 1, 1)  # hipExtModuleLaunchKernel counts work-items
    assert kernels[121].dispatch_ns == 4203669603834612
    assert {kernel.tid for kernel in kernels.values()} == {597913, 598009}
    listed = [e["dur"] for e in json.loads(data)["traceEvents"] if e.get("cat") == "kernel"]
    assert sum(kernel.duration_ns for kernel in kernels.values()) == round(sum(listed) * 1000)


def test_the_host_the_rank_and_the_process():
    data = document(STEPS, host_name="node7", distributedInfo={"backend": "nccl", "rank": 5})
    header = parse(data)[1][0].header
    assert (header.host, header.pid, header.unix_ns(0)) == ("node7", PID, BASE_NS)
    assert found(data, records.Process) == [
        records.Process(time_ns=1_000_000, pid=PID, name="python3", rank=5)
    ]


def test_a_kernel_finds_its_call_wherever_that_is_and_does_without_one():
    alone = event("kernel", "graph node", 2000, 1, 0, 9, grid=[2, 1, 1], block=[8, 1, 1])
    copy = event("gpu_memcpy", "Memcpy DtoH (Device -> Pageable)", 2001, 1, 0, 9)
    data = document([alone, copy, *reversed(STEPS)])
    assert [(k.pid, k.tid, k.queue_id, k.grid) for k in found(data, records.Kernel)] == [
        *[(PID, PID, 7, (256, 1, 1))] * 2,
        (PID, 0, 9, (16, 1, 1)),
    ]
    (copied,) = found(data, records.Copy)
    assert (copied.size_bytes, copied.src_gpu_id, copied.dst_gpu_id) == (None, None, 0)


def test_old_versions_count_from_1970_and_have_other_categories():
    start_us = BASE_NS // 1000
    events = [
        event("Operator", "ProfilerStep#4", f"{start_us}.0", "50", str(PID)),
        event("Runtime", "hipMemcpy", start_us + 1, 5, correlation=1),
        event("Memcpy", "Memcpy HtoD", start_us + 2, 3, 0, "stream 7", correlation=1, bytes=64),
    ]
    reader, batches = parse(document(events, base_ns=None))
    mark, call, copy = batches[2]
    assert batches[0].header.unix_ns(mark.time_ns) == BASE_NS
    assert (mark.values, call.name, copy.size_bytes) == ({"number": 4}, "hipMemcpy", 64)
    assert reader.problems == []


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("piece_bytes", [1, 7, 1 << 16])
def test_what_the_profiler_lets_through_is_mended_wherever_the_bytes_are_cut(encoding, piece_bytes):
    text = document([*STEPS, event("user_annotation", "NAME", 1500, 1, speed="RATE")]).decode()
    data = text.replace('"RATE"', "-inf,").replace("NAME", "é\t1").encode(encoding)
    assert recognises(data[:64])
    assert found(data, records.Mark, piece_bytes=piece_bytes)[-1].name == "é 1"
    assert parse(data, piece_bytes)[0].problems == []


def test_bytes_that_are_not_text_spoil_only_their_name():
    data = document([event("user_annotation", "NAME", 1, 1), *STEPS]).replace(b"NAME", b"a\xff")
    assert [mark.name for mark in found(data, records.Mark)] == ["a\ufffd", *["ProfilerStep"] * 2]


def test_a_cut_off_file_keeps_its_events_and_says_that_its_date_is_unknown():
    data = document(STEPS)
    reader, batches = parse(data[: data.index(b"ProfilerStep#1")])
    assert [record.kind for record in batches[2]] == ["mark", "api_call", "kernel"]
    assert (batches[0].header.start_unix_ns, batches[-1].end.complete) == (None, False)
    cut, undated = reader.problems
    assert "cut off or damaged" in cut
    assert "does not say when it was made" in undated


def test_events_without_a_time_are_counted():
    bad = [event("user_annotation", "x", start, 1) for start in (None, "soon", -1, 1e300)]
    reader, batches = parse(document([*bad, *STEPS]))
    assert len(batches[2]) == 6
    assert "has 4 events with no valid time" in reader.problems[0]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (document([event("v8", "compile", 1, 1)]), "holds no event of PyTorch's profiler"),
        (b'{"schemaVersion": 1, "traceEv', "damaged before its first event"),
        (b'{"traceEvents": ' + b"[" * 10**6, "damaged before its first event"),
        (b'{"traceEvents": ["' + b"x," * 10**6, "damaged before its first event"),
    ],
    ids=["another tool's", "cut off", "deep", "long"],
)
def test_other_json_is_refused(data, message, monkeypatch):
    monkeypatch.setattr(torch_json, "MAX_VALUE_BYTES", 10**5)
    with pytest.raises(InputError, match=message):
        parse(data)


def test_logs_are_not_taken_for_traces():
    for head in b'{"MESSAGE": "amdgpu: x"}\n', b"[   12.5] amdgpu", b"", b"\xff\xfe\0":
        assert not recognises(head)


def test_memory_does_not_grow_with_the_file(monkeypatch):
    monkeypatch.setattr("tracer.logs.torch_trace.BATCH_RECORDS", 100)

    def peak_bytes(steps):
        reader = TorchTrace("torch.json")
        tracemalloc.start()
        try:
            reader.feed(b'{"traceEvents": [')
            for number in range(steps):
                reader.feed(json.dumps(step(number, 100 * number, 90))[1:-1].encode() + b",")
            reader.feed(b"{}]}")
            assert sum(batch.count(records.Kernel) for batch in reader.finish()) == steps
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak_bytes(1000) < 1.5 * peak_bytes(100)
