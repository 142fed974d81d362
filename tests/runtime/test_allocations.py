"""Allocations and frees on the real runtimes, against what the job itself says it did."""

import pytest

import tracer
from support.runtime import GPU, HIP_VERSIONS, PROGRAMS, VERSIONS, Rig, hsa_job, program
from tracer.analysis.symbols.lookup import Symbols
from tracer.records import Allocation, Free


def in_order(rig):
    return sorted(rig.read(Allocation) + rig.read(Free), key=lambda record: record.time_ns)


def symbols_of(rig):
    symbols = Symbols()
    with tracer.read(rig.recording) as recording:
        for batch in recording.batches():
            symbols.feed(batch)
    return symbols


@pytest.mark.parametrize("version", HIP_VERSIONS)
def test_each_kind_of_memory_with_its_line(tmp_path, version):
    rig = Rig(tmp_path, version)
    said = rig.record([program("memory_job", "-g", version=version)]).stdout.splitlines()
    found, symbols = in_order(rig), symbols_of(rig)

    def line(record, frame=0):
        return symbols.locate(record.pid, record.stack[frame] - 1, record.time_ns).line

    def describe(record):
        size, memory = getattr(record, "size_bytes", 0), getattr(record, "memory", "-")
        return f"{record.kind} {record.address} {size} {memory} {line(record)}"

    if any("to be measured" in notice.text for notice in rig.read(tracer.records.Notice)):
        said = said[len(said) - len(found) :]  # a HIP that is newer than we are
    assert list(map(describe, found)) == said
    allocations = [record for record in found if isinstance(record, Allocation)]
    assert {a.gpu_id for a in allocations if a.memory == "device"} <= {GPU}
    assert {a.gpu_id for a in allocations if a.memory != "device"} <= {None}
    source = (PROGRAMS / "memory_job.c").read_text().splitlines()
    callers = [source[line(a, 1) - 1].split()[2] for a in allocations if a.size_bytes == 5000]
    assert callers == (3 * ["first", "second"])[6 - len(callers) :]


@pytest.mark.parametrize("version", [VERSIONS[0], VERSIONS[-1]])
def test_a_job_on_the_hsa_runtime_alone(tmp_path, version):
    rig = Rig(tmp_path, version)
    host, back, device, pinned = map(int, rig.record(hsa_job("pin")).stdout.split()[:4])
    found, symbols = in_order(rig), symbols_of(rig)
    assert [(r.address, getattr(r, "memory", None), getattr(r, "gpu_id", None)) for r in found] == [
        (host, "host", None),
        (back, "host", None),
        (device, "device", GPU),
        (pinned, "registered", None),
        (pinned, None, None),
        (device, None, None),
    ]
    functions = [symbols.locate(r.pid, r.stack[0] - 1, r.time_ns).function for r in found]
    assert functions == 3 * ["allocate"] + 3 * ["pin_and_release"]
