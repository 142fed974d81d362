"""Constructed scenarios for the analysis. They are events: the real pairer makes the spans."""

from support.recordings import GPU0, GPU1, header
from tracer import Batch, End
from tracer import records as r
from tracer.analysis import analyse
from tracer.kfd.pairing import Pairers

US, MS, S = 10**3, 10**6, 10**9
KIB, MIB = 1 << 10, 1 << 20
PID = 4242
BASE = 0x7F3A_0000_0000
HOSTILE = "<img src=x onerror=alert(1)>\x1b[2J\x9b31m\n\r\u202e\"'&{0}%s"


def stall(start, length, trigger="userptr", *, retries=0, pid=PID, gpus=(GPU0, GPU1)):
    """Every GPU reports it, a microsecond after the last. A `length` of None never ends."""
    found = []
    for number, gpu_id in enumerate(gpus):
        who = {"pid": pid, "gpu_id": gpu_id}
        found.append(r.QueueEvict(time_ns=start + number * US, trigger=trigger, **who))
        for retry in range(retries):
            found.append(r.QueueRestore(time_ns=start + (retry + 1) * MS, rescheduled=True, **who))
        if length is not None:
            found.append(r.QueueRestore(time_ns=start + length, **who))
    return found


def move(start, address, size, trigger, *, to, length=MS, error=0, pid=PID, gpu_id=GPU0):
    source, target = (0, gpu_id) if to == "gpu" else (gpu_id, 0)
    what = {"pid": pid, "address": address, "size_bytes": size, "trigger": trigger}
    what |= {"src_gpu_id": source, "dst_gpu_id": target}
    ends = [] if length is None else [r.MigrateEnd(time_ns=start + length, error=error, **what)]
    return [r.MigrateStart(time_ns=start, **what), *ends]


def fault(start, address, length=100 * US, *, pid=PID, gpu_id=GPU0):
    what = {"pid": pid, "gpu_id": gpu_id, "address": address}
    return [
        r.FaultStart(time_ns=start, access="read", **what),
        r.FaultEnd(time_ns=start + length, resolution="migrated", **what),
    ]


def ping_pong(
    start, trips, *, address=BASE, size=2 * MIB, period=20 * MS, back="pagefault_cpu", pid=PID
):
    found = []
    for time_ns in range(start, start + trips * period, period):
        found += fault(time_ns, address, MS + 20 * US, pid=pid)
        found += move(time_ns + 10 * US, address, size, "pagefault_gpu", to="gpu", pid=pid)
        found += move(time_ns + period // 2, address, size, back, to="host", pid=pid)
    return found


def host(end, *busy):
    """Readings every 100 ms. Each of `busy` is a time, and the counters that rose then."""
    rises = {time_ns // (100 * MS): vmstat for time_ns, vmstat in busy}
    return [
        r.HostActivity(
            time_ns=(step + 1) * 100 * MS, interval_ns=100 * MS, vmstat=rises.get(step, {})
        )
        for step in range(end // (100 * MS))
    ]


def process(name="python", *, pid=PID, time_ns=0, **fields):
    return [r.Process(time_ns=time_ns, pid=pid, name=name, **{"start_ns": 0} | fields)]


def kernel(start, length, name, *, pid=PID, gpu_id=GPU0, dispatch_id=1):
    return [
        r.Kernel(
            time_ns=start,
            pid=pid,
            tid=pid,
            duration_ns=length,
            outcome="open" if length is None else "complete",
            name=name,
            gpu_id=gpu_id,
            queue_id=1,
            dispatch_id=dispatch_id,
            dispatch_ns=start,
            grid=(64, 1, 1),
            workgroup=(64, 1, 1),
        )
    ]


def in_order(events):
    """As they would arrive: a kernel comes when it has ended."""
    return sorted(events, key=lambda e: (e.time_ns or 0) + (getattr(e, "duration_ns", 0) or 0))


def paired(events, *, end=20 * S, piece=1 << 20, **fields):
    """One trace's batches, of `piece` records each."""
    pairers = Pairers()
    whole = Batch(in_order(events), header=header(**fields), end=end and End(time_ns=end))
    return [batch for part in whole.pieces(piece) for batch in pairers.feed(part)]


def report_on(events, **options):
    return analyse(paired(events, **options))


def ids(report):
    return [finding.id for finding in report.findings]


def troubled(name="python"):
    """Twenty seconds with most kinds of trouble, and `name` wherever text comes from outside."""
    call = {"pid": PID, "tid": PID, "duration_ns": 40 * US, "outcome": "complete"}
    events = process(name, job=name, container=name) + process("worker", pid=4243)
    events += stall(4 * S, 3 * S, retries=5) + stall(12 * S, 400 * MS, "svm", pid=4243)
    events += host(20 * S, (4 * S, {"compact_stall": 12, "pgmigrate_success": 41_000, name: 1}))
    events += ping_pong(8 * S, 30, address=BASE + 512 * MIB, size=8 * MIB, period=200 * MS)
    for step in range(200):
        time_ns, address = S + step * 10 * MS, BASE + step * 2 * MIB
        events += fault(time_ns, address, 2 * MS)
        events += move(time_ns + US, address, 2 * MIB, "pagefault_gpu", to="gpu")
    events += move(15 * S, BASE, 400 * MIB, "prefetch", to="host", length=90 * MS)
    events += kernel(S, 2 * S, f"init_{name}") + kernel(3500 * MS, 4 * S, "gemm", dispatch_id=2)
    return [
        *events,
        r.Mapping(
            time_ns=S, pid=PID, address=BASE + 512 * MIB, size_bytes=64 * MIB, path=f"/{name}"
        ),
        r.ApiCall(time_ns=S, name=name, **call),
        r.Copy(time_ns=S, size_bytes=MIB, src_gpu_id=0, dst_gpu_id=GPU0, **call),
        r.DispatchCounters(
            time_ns=S, pid=PID, dispatch_id=1, name="gemm", duration_ns=S, counters={name: 7}
        ),
        r.Counter(time_ns=20 * S, name=name, value=5, delta=5, unit=name),
        r.Sample(time_ns=S, event=name, pid=PID, tid=PID, ip=BASE + 513 * MIB),
        r.VmFault(time_ns=17 * S, gpu_id=GPU0, tid=PID, name=name),
        r.KernelLog(time_ns=17 * S, text=f"amdgpu: page fault in {name}"),
        r.ResetStart(time_ns=18 * S, gpu_id=GPU0, sequence=1, cause=f"job hang {name}"),
        r.Throttle(time_ns=19 * S, gpu_id=GPU0, reasons=(name,), count=1),
        r.Notice(time_ns=0, topic=name, text=name),
        r.Unknown(time_ns=0, text=name),
        r.Lost(time_ns=19 * S, where=name, count=3, kinds=(name,)),
    ]
