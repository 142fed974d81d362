"""A report speaks of allocations and kernels. The driver's events here are constructed."""

import attrs
import pytest

from support.report import (
    BASE,
    KIB,
    MIB,
    MS,
    PID,
    US,
    S,
    fault,
    kernel,
    move,
    ping_pong,
    process,
    report_on,
)
from support.runtime import PROGRAMS, Rig, program
from tracer import records as r
from tracer.analysis.totals import allocations


def allocation(time_ns, address, size, memory="managed"):
    return [
        r.Allocation(
            time_ns=time_ns, pid=PID, tid=PID, address=address, size_bytes=size, memory=memory
        )
    ]


def free(time_ns, address):
    return [r.Free(time_ns=time_ns, pid=PID, tid=PID, address=address)]


def page_fault(time_ns, address):
    lines = [
        "amdgpu 0000:03:00.0: amdgpu: [gfxhub0] no-retry page fault (src_id:0 ring:24 vmid:8 "
        f"pasid:32769, for process app pid {PID} thread app pid {PID})",
        f"amdgpu 0000:03:00.0: amdgpu:   in page starting at address {address:#018x} from IH "
        "client 0x1b (UTCL2)",
    ]
    return [r.KernelLog(time_ns=time_ns, text=text) for text in lines]


def evidence(report, id_):
    (finding,) = [finding for finding in report.findings if finding.id == id_]
    return finding.evidence


def test_adjacent_allocations_are_two_ranges():
    events = ping_pong(S, 30) + ping_pong(S + MS, 30, address=BASE + 2 * MIB)
    assert [(hot.size_bytes, hot.allocation) for hot in report_on(events).ranges] == [
        (4 * MIB, None)
    ]
    events += allocation(MS, BASE, 2 * MIB) + allocation(MS, BASE + 2 * MIB, 2 * MIB - 100)
    ranges = sorted(report_on(events).ranges, key=lambda hot: hot.address)
    assert [(hot.size_bytes, hot.allocation.address, hot.round_trips) for hot in ranges] == [
        (2 * MIB, BASE, 30),
        (2 * MIB, BASE + 2 * MIB, 30),
    ]


def test_where_nothing_migrates_faults_are_split_by_allocation():
    events = allocation(MS, BASE, MIB) + allocation(MS, BASE + MIB, 3 * MIB)
    for step in range(8):
        events += fault(S + step * MS, BASE + step * 512 * KIB)
    assert [(h.size_bytes, h.faults, h.allocation.address) for h in report_on(events).ranges] == [
        (3 * MIB, 6, BASE + MIB),
        (MIB, 2, BASE),
    ]


def test_a_range_gets_the_allocation_of_its_own_time():
    events = allocation(MS, BASE, 8 * MIB) + free(2 * MS, BASE)
    events += allocation(3 * MS, BASE, 16 * MIB) + ping_pong(S, 30) + free(5 * S, BASE)
    events += allocation(6 * S, BASE, 4 * MIB, "device")
    report = report_on(events, piece=3)
    assert [(h.allocation.size_bytes, h.allocation.memory) for h in report.ranges] == [
        (16 * MIB, "managed")
    ]
    assert evidence(report, "ping-pong").startswith(f"2 MiB of the 16 MiB allocated at {BASE:#x}")


@pytest.mark.parametrize(
    ("beside", "expected"), [(None, ("reduce",)), ("reduce", ("reduce",)), ("other", ())]
)
def test_a_kernel_is_named_only_if_no_other_ran_then(beside, expected):
    events = ping_pong(S, 30) + move(3 * S + US, BASE, 2 * MIB, "prefetch", to="gpu")
    events += kernel(3 * S, 5 * MS, "beside_a_prefetch")
    for start in range(S, S + 30 * 20 * MS, 20 * MS):
        events += kernel(start - US, 2 * MS, "reduce") + kernel(start + 3 * MS, MS, "later")
        events += kernel(start, MS, beside) if beside else []
    assert report_on(events).ranges[0].kernels == expected


def test_ping_pong_is_not_told_to_prefer_a_gpu():
    (finding,) = report_on(ping_pong(S, 30)).findings
    assert "hipMemAdviseSetPreferredLocation, hipCpuDeviceId" in finding.advice


def test_sizes_near_the_limit_give_no_negative_total():
    events = kernel(S - MS, S, "reduce") + ping_pong(S, 30, address=4096, size=2**63 - 8192)
    events += allocation(MS, 4096, 2**64 - 2) + allocation(MS, 2**64 - 2, 2**64 - 2)
    report = report_on(events)
    hot, (totals,) = report.ranges[0], report.processes[0].kernels
    assert min(hot.bytes_to_gpu, hot.bytes_to_host, totals.migrated_bytes) >= 2**60


LIVE = f"the 64 MiB allocated at {BASE:#x}"


@pytest.mark.parametrize(
    ("address", "place"),
    [
        (BASE, f"at the start of {LIVE}"),
        (BASE + MIB, f"1 MiB into {LIVE}"),
        (BASE + 64 * MIB, f"just past the end of {LIVE}"),
        (BASE + 64 * MIB + 4 * KIB, f"4 KiB past the end of {LIVE}"),
        (BASE - 12 * KIB, f"8 KiB before the start of {LIVE}"),
        (BASE + 513 * MIB, "in a buffer freed 12 ms earlier"),
        (
            BASE + 64 * MIB + 32 * KIB,
            f"in a buffer freed 1 s earlier, and 32 KiB past the end of {LIVE}",
        ),
        (BASE + 1024 * MIB, None),  # allocated only afterwards
        (4096, None),
    ],
)
def test_a_faults_address_is_placed(address, place):
    events = process("app") + allocation(MS, BASE, 64 * MIB, "device") + free(3 * S, BASE)
    events += allocation(MS, BASE + 512 * MIB, 2 * MIB) + free(2 * S - 12 * MS, BASE + 512 * MIB)
    events += allocation(MS, BASE + 64 * MIB + 32 * KIB, 4 * KIB)
    events += free(S, BASE + 64 * MIB + 32 * KIB) + allocation(3 * S, BASE + 1024 * MIB, MIB)
    text = evidence(report_on(events + page_fault(2 * S, address)), "vm-fault")
    assert f"The address is {place}." in text if place else "The address is" not in text


def test_nothing_is_placed_once_allocations_were_lost():
    events = process("app") + allocation(MS, BASE, MIB) + free(S, BASE) + page_fault(2 * S, BASE)
    events.append(r.Lost(time_ns=S, where="runtime", count=1, kinds=("allocation", "free")))
    assert "freed" not in evidence(report_on(events), "vm-fault")


def test_what_was_freed_longest_ago_is_forgotten_first(monkeypatch):
    monkeypatch.setattr(allocations, "MAX_KEPT", 10)
    events = allocation(MS, BASE, 2 * MIB) + ping_pong(S, 30)
    for step in range(100):
        events += allocation(2 * S + step * MS, 4096, 4096) + free(2 * S + step * MS + US, 4096)
    report = report_on(events)
    assert report.ranges[0].allocation.address == BASE
    assert any("Old allocations" in note.title for note in report.notes)


def test_the_lines_of_a_real_jobs_allocations(tmp_path):
    rig = Rig(tmp_path)
    rig.record([program("memory_job", "-g")])
    source = (PROGRAMS / "memory_job.c").read_text().splitlines()
    line = next(n for n, text in enumerate(source, 1) if "MADE(hipMallocManaged" in text)
    (made,) = [found for found in rig.read(r.Allocation) if found.memory == "managed"]
    freed = next(f for f in rig.read(r.Free) if f.time_ns > made.time_ns)
    # The real records, moved to the constructed events' process and time.
    events = process("app") + [attrs.evolve(m, pid=PID, time_ns=0) for m in rig.read(r.Mapping)]
    events += [attrs.evolve(made, pid=PID, time_ns=MS), attrs.evolve(freed, pid=PID, time_ns=3 * S)]
    events += kernel(S - MS, S, "reduce") + ping_pong(S, 30, address=made.address)
    for start in range(S + 10 * MS - US, S + 600 * MS, 20 * MS):
        where = {"pid": PID, "tid": PID, "ip": freed.stack[0] - 1, "address": made.address}
        events.append(r.Sample(time_ns=start, event="page-faults", **where))
    report = report_on(events + page_fault(3 * S + 12 * MS, made.address))
    assert evidence(report, "ping-pong").startswith(f"2 MiB from memory_job.c:{line} made 30 round")
    assert evidence(report, "ping-pong").endswith(
        f"It was pulled to the GPU by reduce, and back by main (memory_job.c:{line + 1})."
    )
    assert f"freed 12 ms earlier at memory_job.c:{line + 1}." in evidence(report, "vm-fault")
