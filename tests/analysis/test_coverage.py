"""No all-clear while blind: what a trace could see, in the summary and in the guards."""

import pytest

from support.recordings import GPU0, GPU1, header
from support.report import BASE, MS, PID, S, fault, kernel, paired, process, report_on, stall
from tracer import Gpu
from tracer import records as r
from tracer.analysis import Live, analyse, check
from tracer.analysis.report.conditions import exit_status
from tracer.records.coverage import Coverage

WRAPPER = 7
KINDS = [kind.kind for kind in r.kfd.KINDS if kind not in r.kfd.SPANS]


def launched(**driver):
    settings = {"kfd": {"coverage": "process", "kinds": KINDS, **driver}}
    return {"target": "command", "pid": WRAPPER, "settings": settings}


def counters(evicted_ms, pid=PID):
    return [r.ProcessCounters(time_ns=9 * S, pid=pid, gpu_id=GPU0, evicted_ms=evicted_ms)]


def guard(report, condition):
    (result,) = check(report, condition)
    return result.outcome, exit_status([result])


@pytest.mark.parametrize(
    ("architecture", "throttles", "vm_faults"),
    [
        ("gfx908", 0, 0),
        ("gfx90a", 0, 0),
        ("gfx942", 0, 0),
        ("gfx950", 0, 0),
        ("gfx906", None, 0),
        ("gfx1030", None, None),
        ("gfx1100", None, 0),
        ("gfx1201", None, 0),
        (None, 0, 0),
    ],
)
def test_a_kind_that_a_gpu_cannot_send_is_not_measured(architecture, throttles, vm_faults):
    batches = paired([], gpus=(Gpu(gpu_id=GPU0, architecture=architecture),))
    report, live = analyse(batches), Live()
    assert (report.hosts[0].throttles, report.hosts[0].vm_faults) == (throttles, vm_faults)
    assert guard(report, "throttles>0") == ("passed" if throttles == 0 else "unseen", 0)
    live.add(batches[0])
    (gpu,) = live.snapshot().gpus
    assert ("throttles" in gpu.measured, "vm_faults" in gpu.measured) == (
        throttles == 0,
        vm_faults == 0,
    )


def test_one_gpu_of_two_may_be_measured():
    gpus = Gpu(gpu_id=GPU0, architecture="gfx90a"), Gpu(gpu_id=GPU1, architecture="gfx1036")
    coverage = Coverage.of(header(gpus=gpus))
    assert [coverage.measures(r.VmFault, gpu_id) for gpu_id in (GPU0, GPU1, None)] == [
        True,
        False,
        False,
    ]


@pytest.mark.parametrize("driver", [3, {"kinds": 3, "coverage": []}, {"kinds": [{}]}])
def test_a_header_with_odd_settings_has_a_coverage(driver):
    assert Coverage.of(header(settings={"kfd": driver})).scope in ("none", "unknown")


def test_a_wrapper_whose_workers_nobody_looked_for_gets_no_all_clear():
    report = report_on([], **launched())
    assert "cannot be ruled out" in report.summary
    assert "no stall" not in report.summary
    assert [spot.id for spot in report.blind_spots] == ["partial-coverage"]
    for condition in "stalled>100ms", "faults>0", "findings>0":
        assert guard(report, condition) == ("unseen", 4)
    assert guard(report, "resets>0") == guard(report, "duration>1h") == ("passed", 0)


@pytest.mark.parametrize(
    ("driver", "events"),
    [({"children": True}, []), ({"finds_workers": True}, []), ({}, counters(0, WRAPPER))],
)
def test_a_job_with_no_untraced_worker_passes(driver, events):
    report = report_on(events, **launched(**driver))
    assert report.summary.startswith("Nothing here explains a slowdown")
    assert guard(report, "stalled>100ms") == ("passed", 0)


def test_an_untraced_worker_is_named_and_only_its_counters_speak_for_it():
    events = process(covered=False) + counters(20)
    report = report_on(events, **launched(children=True, finds_workers=True))
    worker = next(found for found in report.processes if found.pid == PID)
    assert (worker.covered, worker.stalls, worker.driver.stalled_ns) == (False, None, 20 * MS)
    assert report.summary.startswith("The job had 1 GPU process whose events were not traced")
    assert "python (pid 4242)" in report.notes[0].evidence
    assert guard(report, "stalled>10ms") == ("failed", 3)
    assert guard(report, "stalls>0") == guard(report, "longest-stall>10ms") == ("unseen", 4)
    # It might be stopped for good, which its counters would not show.
    assert guard(report, "stalled>100ms") == ("unseen", 4)


def test_an_untraced_worker_with_no_counters_settles_nothing():
    report = report_on(process(covered=False), **launched(finds_workers=True))
    assert guard(report, "stalled>100ms") == ("unseen", 4)


def test_a_finding_does_not_hide_an_untraced_worker():
    events = process(covered=False) + stall(S, 5 * S, pid=WRAPPER)
    report = report_on(events, **launched(finds_workers=True))
    assert (
        report.summary
        == f"{report.findings[0].title}. The events of 1 GPU process were not traced."
    )


def test_a_healthy_covered_worker_is_listed_by_the_report_and_by_top():
    batches = paired(process(covered=True, namespace_pid=57), **launched(children=True))
    worker = next(found for found in analyse(batches).processes if found.pid == PID)
    assert (worker.stalls, worker.faults, worker.namespace_pid) == (0, 0, 57)
    live = Live()
    live.add(batches[0])
    assert live.snapshot().processes[0].measured == {"stalls", "faults", "migrations"}


@pytest.mark.parametrize("node_end", [20 * S, 10 * S])
def test_the_nodes_recorder_makes_up_for_a_blind_trace_while_it_runs(node_end):
    node = paired(fault(S, BASE), end=node_end, settings={"kfd": {"coverage": "all"}})
    report = analyse(node + paired([], **launched()))
    assert bool(report.blind_spots) == (node_end < 20 * S)


def test_what_nothing_could_measure_keeps_the_status_0():
    no_gpu = report_on([], settings={"kfd": None}, gpus=())
    for condition in "stalled>1s", "findings>0", "resets>0", "incidents>0":
        (result,) = check(no_gpu, condition)
        assert (result.outcome, result.no_gpu, exit_status([result])) == ("unseen", True, 0)
    assert guard(report_on([]), "kernels>0") == ("unseen", 0)


def test_one_blind_host_among_others_is_no_pass():
    blind = paired([], host="node2", settings={"kfd": {"coverage": "device", "kinds": []}})
    report = analyse(paired(fault(S, BASE)) + blind)
    assert guard(report, "stalls>0") == ("unseen", 4)
    assert guard(report, "resets>0") == ("unseen", 0)


def test_a_failure_comes_before_a_blind_spot_and_says_the_limit():
    checks = check(
        report_on(stall(S, 1500 * MS, pid=WRAPPER), **launched()), "faults>0", "stalled>100ms"
    )
    assert exit_status(checks) == 3
    assert checks[1].message == "Failed 'stalled>100ms': stalled is 1.5 s, over the limit of 100 ms"


def test_a_lower_bound_passes_with_a_caveat():
    (result,) = check(report_on([r.Lost(time_ns=S, where="driver")]), "stalls>0")
    assert (result.outcome, result.caveat) == ("passed", True)


def test_kernels_that_could_not_be_seen_are_no_pass():
    unseen = r.Lost(time_ns=S, where="runtime", kinds=("kernel",))
    assert guard(report_on([*kernel(S, MS, "a"), unseen]), "kernels>5") == ("unseen", 0)


def test_incidents_count():
    line = "amdgpu 0000:0a:00.0: amdgpu: ring comp_1.1.0 timeout, signaled seq=1, emitted seq=3"
    report = report_on([r.KernelLog(time_ns=S, text=line)])
    assert guard(report, "hangs>0") == guard(report, "incidents>0") == ("failed", 3)


@pytest.mark.parametrize(
    ("fields", "first_words", "is_finding"),
    [
        ({"exit_status": 139, "signal": 11}, "was killed by SIGSEGV.", True),
        ({"exit_status": 137, "signal": 9}, "was killed by SIGKILL.", True),
        (
            {"exit_status": 134},
            "exited with status 134, which usually means death by SIGABRT.",
            True,
        ),
        ({"exit_status": 143, "signal": 15}, "was killed by SIGTERM.", False),
    ],
)
def test_a_job_that_died_of_a_signal_says_so_first(fields, first_words, is_finding):
    events = [*process(), *stall(S, 5 * S), r.ProcessExit(time_ns=9 * S, pid=PID, **fields)]
    report = report_on(events, target="command", pid=PID)
    assert report.summary.startswith(
        f"python (pid 4242) {first_words} python (pid 4242) was stopped"
    )
    assert (report.findings[0].id == "job-killed") == is_finding


@pytest.mark.parametrize("status", [0, 1, 128, 255])
def test_an_ordinary_exit_status_is_no_death(status):
    report = report_on([r.ProcessExit(time_ns=S, pid=PID, exit_status=status)], pid=PID)
    assert (report.findings, report.processes[0].exit_status) == ((), status)


def test_a_death_under_the_runtime_library_says_that_it_was_on():
    died = r.ProcessExit(time_ns=S, pid=PID, exit_status=134, signal=6)
    report = report_on([died], pid=PID, settings={"runtime": {"activity": True}})
    assert "without --runtime" in report.findings[0].advice


def test_xnack_off_qualifies_an_all_clear_and_ends_no_other_report():
    quiet = report_on(process(environment={}))
    assert quiet.summary.startswith("Nothing here explains a slowdown")
    assert "any managed memory stays on the host" in quiet.summary
    stalled = report_on(process(environment={}) + stall(S, 5 * S))
    assert "xnack-off" not in [note.id for note in stalled.notes]
    on_by_default = r.HostSettings(time_ns=0, settings={"amdgpu.noretry": "0"})
    assert "XNACK" not in report_on([*process(environment={}), on_by_default]).summary
