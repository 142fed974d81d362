"""Each rule has a scenario that fires it, and near misses that do not."""

import attrs
import pytest

from support.recordings import GPU0, GPU1
from support.report import (
    BASE,
    KIB,
    MIB,
    MS,
    PID,
    US,
    S,
    fault,
    host,
    ids,
    kernel,
    move,
    ping_pong,
    process,
    report_on,
    stall,
)
from tracer import Gpu
from tracer import records as r

COMPACTION = {"compact_stall": 12, "pgmigrate_success": 41_000}
MI300A = (Gpu(gpu_id=GPU0, architecture="gfx942", device_id=0x74A0),)
MI300X = (Gpu(gpu_id=GPU0, architecture="gfx942", device_id=0x74A1),)


def settings(**values):
    return [
        r.HostSettings(time_ns=0, settings={k.replace("__", "."): v for k, v in values.items()})
    ]


def compacted(length=3 * S, at=4 * S, vmstat=COMPACTION, trigger="userptr"):
    return process() + stall(4 * S, length, trigger, retries=2) + host(20 * S, (at, vmstat))


def loading(count=400, unmaps=True, length=10 * MS, period=30 * MS):
    events = []
    for time_ns in range(S, S + count * period, period):
        events += stall(time_ns, length, "svm")
        what = {"address": BASE, "size_bytes": MIB, "trigger": "unmap_from_cpu"}
        events += [r.Unmap(time_ns=time_ns, pid=PID, gpu_id=GPU0, **what)] * unmaps
    return events


def scanned(setting="1", counter="numa_pte_updates", times=range(S, 19 * S, 2 * S)):
    events = [event for time_ns in times for event in stall(time_ns, 250 * MS, "svm")]
    events += host(20 * S, *((time_ns, {counter: 65_536}) for time_ns in times))
    return events + process() + settings(kernel__numa_balancing=setting)


def evicted(fault_at=3 * S, address=BASE + MIB):
    return move(2 * S, BASE, 2 * MIB, "ttm_eviction", to="host") + fault(fault_at, address)


def pulled(count=2000, size=4 * KIB, period=MS, length=50 * US):
    events = move(0, BASE, count * size, "prefetch", to="gpu")
    for step in range(count):
        where = S + step * period, BASE + step * size, size
        events += move(*where, "pagefault_cpu", to="host", length=length)
    return events


def exits(time_ns):
    return [r.ProcessExit(time_ns=time_ns, pid=PID)]


def one_way_then_the_other():
    there = [e for n in range(20) for e in move(S + n * 5 * MS, BASE, MIB, "prefetch", to="gpu")]
    back = (move(2 * S + n * 5 * MS, BASE, MIB, "pagefault_cpu", to="host") for n in range(20))
    return there + [event for pair in back for event in pair]


def failing(events):
    return [attrs.evolve(e, error=-12) if isinstance(e, r.MigrateEnd) else e for e in events]


def reset(time_ns, sequence=1, cause="job hang", ends=True):
    events = []
    for gpu_id in GPU0, GPU1:
        events += [r.ResetStart(time_ns=time_ns, gpu_id=gpu_id, sequence=sequence, cause=cause)]
        events += [r.ResetEnd(time_ns=time_ns + S, gpu_id=gpu_id, sequence=sequence)] * ends
    return events


VM_FAULT = r.VmFault(time_ns=9 * S, gpu_id=GPU0, tid=PID, name="python")
HOT = r.Throttle(time_ns=S, gpu_id=GPU0, reasons=("TEMP_HOTSPOT",), count=1)
LOG_LINE = r.KernelLog(time_ns=9 * S, text="amdgpu: [gfxhub] page fault")

FIRES = {
    "host-memory-stalls": {
        "compaction": compacted(),
        "reclaim": compacted(vmstat={"pgsteal_kswapd": 9000}, trigger="svm"),
        "swap": compacted(vmstat={"pswpout": 9000}),
        "no record of the host": stall(4 * S, 3 * S, retries=9),
    },
    "many-short-stalls": {"a model loads": loading(), "no unmaps": loading(unmaps=False)},
    "numa-balancing": {"scans": scanned()},
    "stuck-restore": {
        "alive": process() + stall(15 * S, None, retries=40),
        "in a log": stall(15 * S, None, retries=40),
    },
    "vram-oversubscribed": {
        "ttm stalls": [e for n in range(5) for e in stall(n * S, 100 * MS, "ttm")],
        "evicted, then wanted": evicted(),
    },
    "ping-pong": {
        "with the CPU": ping_pong(S, 8),
        "between GPUs": ping_pong(S, 30, back="pagefault_gpu"),
        "often enough to look like a storm": ping_pong(S, 1500, size=4 * KIB, period=4 * MS),
    },
    "cpu-fault-storm": {"pages": pulled(), "blocks": pulled(1000, 2 * MIB)},
    "vm-fault": {"one": [VM_FAULT]},
    "gpu-reset": {
        "with its own stall": reset(9 * S) + stall(9 * S, S, "suspend"),
        "begun before the trace": reset(9 * S)[1::2],
    },
    "throttled": {"hot": [HOT]},
    "unexplained-stalls": {"quiet host": compacted(vmstat={}), "sleep": stall(S, S, "suspend")},
}
MISSES = {
    "host-memory-stalls": {
        "the host was busy at another time": compacted(at=12 * S),
        "a few pages": compacted(vmstat={"pgsteal_kswapd": 3}),
        "a brief stall": compacted(length=5 * MS),
        "another trigger": compacted(trigger="ttm"),
    },
    "many-short-stalls": {
        "few": loading(count=40),
        "long": loading(count=110, length=120 * MS, period=150 * MS),
    },
    "numa-balancing": {
        "turned off": scanned(setting="0"),
        "no scans": scanned(counter="thp_fault_alloc"),
        "twice": scanned(times=[S, 3 * S]),
    },
    "stuck-restore": {
        "it exits": process() + stall(15 * S, None, retries=40) + exits(19 * S),
        "the driver saw it exit": [
            *stall(15 * S, None, retries=40),
            r.ProcessEnd(time_ns=19 * S, gpu_id=GPU0, tid=PID, name="python"),
        ],
        "no retries": stall(15 * S, None),
        "just begun": process() + stall(19_900 * MS, None, retries=2),
        "restored": stall(15 * S, 4 * S, retries=40),
    },
    "vram-oversubscribed": {
        "one brief ttm stall": stall(S, 100 * MS, "ttm"),
        "the fault came first": evicted(fault_at=S),
        "the fault is next door": evicted(address=BASE + 2 * MIB),
    },
    "ping-pong": {
        "seven trips": ping_pong(S, 7),
        "prefetched back": ping_pong(S, 30, back="prefetch"),
        "evicted": ping_pong(S, 30, back="ttm_eviction"),
        "a new range each time": [
            e for n in range(30) for e in ping_pong(S + n * 20 * MS, 1, address=BASE + n * 2 * MIB)
        ],
        "a new process each time": [e for n in range(30) for e in ping_pong(S, 1, pid=n + 1)],
        "repeated requests": one_way_then_the_other(),
        "nothing moved": failing(ping_pong(S, 30)),
        "slow and cheap": ping_pong(0, 8, period=2400 * MS),
    },
    "cpu-fault-storm": {
        "few": pulled(150),
        "large": pulled(1000, 16 * MIB),
        "spread out": pulled(300, period=60 * MS),
    },
    "vm-fault": {"an ordinary fault": fault(S, BASE), "only a log line": [LOG_LINE]},
    "gpu-reset": {"a sleep": stall(S, S, "suspend")},
    "throttled": {"only a log line": [r.KernelLog(time_ns=S, text="amdgpu: throttling logging")]},
    "unexplained-stalls": {"on the way out": process() + stall(S, None, "svm") + exits(3 * S)},
}


def cases(table):
    return [
        pytest.param(id_, events, id=f"{id_}: {name}")
        for id_, scenarios in table.items()
        for name, events in scenarios.items()
    ]


@pytest.mark.parametrize(("id_", "events"), cases(FIRES))
def test_a_scenario_fires_its_rule_and_no_other(id_, events):
    report = report_on(events)
    assert ids(report) == [id_]
    assert report.summary == report.findings[0].title + "."
    assert report.findings[0].evidence
    assert report.findings[0].advice


@pytest.mark.parametrize(("id_", "events"), cases(MISSES))
def test_a_near_miss_does_not(id_, events):
    assert id_ not in ids(report_on(events))


def test_a_healthy_run_has_no_finding():
    events = process() + host(20 * S, (S, COMPACTION)) + settings(kernel__numa_balancing="1")
    events += stall(S, 4 * MS) + stall(19 * S, None, "svm") + exits(19_300 * MS)
    events += [e for n in range(100) for e in ping_pong(2 * S + n * 30 * MS, 1, address=n << 21)]
    report = report_on(events)
    assert ids(report) == []
    assert report.summary.startswith("Nothing here explains a slowdown: 1 stall, 100 page faults")


@pytest.mark.parametrize("events", [ping_pong(S, 20), pulled(300)])
def test_a_moments_flurry_in_an_hour_is_no_finding(events):
    assert (len(report_on(events).findings), ids(report_on(events, end=3600 * S))) == (1, [])


def test_a_kernel_that_never_finishes_is_not_called_nothing():
    assert (
        "kernel spin had not finished at the end, 15 s"
        in report_on(kernel(5 * S, None, "spin")).summary
    )
    assert report_on(kernel(19_900 * MS, None, "just begun")).summary.startswith("Nothing here")


def test_faults_without_migrations_are_normal_on_an_apu():
    events = [e for n in range(3000) for e in fault(n * 5 * MS, BASE + n * 4096, 2 * MS)]
    report = report_on(events, gpus=MI300A)
    assert ids(report) == []
    assert [(hot.address, hot.faults) for hot in report.ranges] == [(BASE, 3000)]


def test_much_paging_in_no_pattern_is_not_called_nothing():
    moves = (move(n * S, n << 30, 1 << 30, "prefetch", to="gpu", length=S // 2) for n in range(10))
    assert "spent 5 s (25% of the time)" in report_on([e for pair in moves for e in pair]).summary


@pytest.mark.parametrize(
    ("gpus", "setting", "said", "unsaid"),
    [
        (MI300X, "1", "vm.compact_unevictable_allowed=0", "MI300A"),
        (MI300X, "0", "is 0 already", "=0"),
        (MI300A, "1", "AMD asks that vm.compact_unevictable_allowed be 1", "=0"),
        ((), "1", "=0 (but not on an MI300A", "already"),
    ],
)
def test_advice_suits_the_gpu(gpus, setting, said, unsaid):
    events = compacted() + settings(vm__compact_unevictable_allowed=setting)
    (finding,) = report_on(events, gpus=gpus).findings
    assert said in finding.advice
    assert unsaid not in finding.advice
    assert "compact_stall +12, pgmigrate_success +41,000" in finding.evidence


def test_advice_follows_the_details():
    def advice(events, **options):
        return report_on(events, **options).findings[0].advice

    assert "less VRAM" in advice(evicted(), gpus=MI300X)
    assert "ttm.pages_limit" in advice(evicted(), gpus=MI300A)
    assert "each GPU" in advice(ping_pong(S, 30, back="pagefault_gpu"))
    assert "cooling" in advice([HOT])
    assert "cooling" not in advice([attrs.evolve(HOT, reasons=("PPT0",))])
    assert "hardware" in advice(reset(S, cause="RAS error"))


@pytest.mark.parametrize(
    ("architecture", "environment", "noretry", "faults", "said"),
    [
        ("gfx90a", {}, "-1", False, "HSA_XNACK=1"),
        ("gfx1100", {"HSA_XNACK": "1"}, "-1", False, "hipMalloc"),
        ("gfx908", {"HSA_XNACK": "1"}, "1", False, "noretry=0"),
        ("gfx90a", {"HSA_XNACK": "1"}, "-1", False, None),
        ("gfx90a", None, "-1", False, None),
        ("gfx90a", {}, "-1", True, None),
    ],
)
def test_xnack_off_is_a_note_and_never_a_finding(architecture, environment, noretry, faults, said):
    events = process(environment=environment) + stall(S, MS) + fault(S, BASE) * faults
    gpus = (Gpu(gpu_id=GPU0, architecture=architecture),)
    report = report_on(events + settings(amdgpu__noretry=noretry), gpus=gpus)
    advice = [note.advice for note in report.notes if note.id == "xnack-off"]
    assert ids(report) == []
    assert [said in text for text in advice] == ([True] if said else [])
    assert architecture != "gfx1100" or "HSA_XNACK" not in advice[0]


def test_ranks_with_the_same_trouble_share_one_finding():
    events = [e for pid in range(1, 9) for e in stall(S, pid * S, pid=pid)]
    (finding,) = report_on(events).findings
    assert [process["pid"] for process in finding.processes] == [8, 7, 6, 5, 4, 3, 2, 1]
    assert finding.cost_ns == sum(range(1, 9)) * S
    assert finding.title.startswith("pid 8 ")
