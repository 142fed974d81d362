"""What the report says of proven causes, and how little it guesses without them.

The inputs are constructed, with figures like those of public reports.
"""

import json

import attrs
import pytest

from support import cli
from support.recordings import GPU0, write
from support.report import BASE, HOSTILE, MIB, MS, PID, US, S, ids, process, report_on, stall
from tracer import Gpu
from tracer import records as r
from tracer.records.causes import CAUSES
from tracer.views.report import comparison, share

HOGGED = (
    "workqueue: svm_range_restore_work [amdgpu] hogged CPU for >10000us 4 times, consider "
    "switching to WQ_UNBOUND"
)


def caused(start, length, cause, name, pid, stack="", *, trigger="userptr", retries=0, **more):
    who = {"culprit_name": name, "culprit_pid": pid, "kernel_stack": tuple(stack.split())}
    record = r.StallCause(time_ns=start - US, pid=PID, trigger=trigger, cause=cause, **who, **more)
    return [record, *stall(start, length, trigger, retries=retries)]


def readings(seconds, rises):
    """One a second. `rises` gives the counters that rose in a second."""
    return [
        r.HostActivity(time_ns=(second + 1) * S, interval_ns=S, vmstat=rises(second) or {})
        for second in range(seconds)
    ]


def only_finding(events, **options):
    (finding,) = report_on(process() + events, **options).findings
    return finding


def test_a_kernel_thread_is_named():
    events = caused(S, 29_200 * MS, "compaction", "kcompactd0", 41, "kcompactd kthread")
    finding = only_finding(events, end=60 * S)
    assert finding.title == (
        "python (pid 4242) was stopped for 29.2 s by memory compaction: kcompactd0 moved its pages"
    )
    assert (finding.id, finding.proven) == ("host-memory-stalls", True)
    assert finding.evidence.startswith("Proven")
    assert "mlock(buffer, size) and run sysctl vm.compact_unevictable_allowed=0" in finding.advice
    assert "vm.compaction_proactiveness=0" in finding.advice


def test_a_neighbour_is_named_with_its_container_and_job():
    where = {"culprit_container": "0123456789ab", "culprit_job": "9001"}
    stack = "try_to_free_mem_cgroup_pages"
    finding = only_finding(caused(S, 8 * S, "reclaim", "rsync", 977, stack, **where))
    assert finding.title.endswith(
        "for 8 s by reclaim: rsync (977) reached the memory limit of their cgroup"
    )
    assert "rsync (977) in container 0123456789ab of job 9001" in finding.evidence
    assert "memory.max" in finding.advice


def test_the_jobs_own_call_has_its_line_whatever_the_host_does():
    code = {"user_stack": (9,), "user_files": ("/no/python3",), "user_offsets": (9,)}
    code |= {"user_build_ids": ("",), "python_file": "/a/loader.py", "python_line": 88}
    starts = range(S, S + 310 * 40 * MS, 40 * MS)
    events = [e for at in starts for e in caused(at, 13 * MS, "fork", "python", PID, **code)]
    report = report_on(process() + events + readings(20, lambda _: {"pgsteal_kswapd": 10**6}))
    assert ids(report) == ["own-call-stalls"]
    assert report.summary == (
        "python (pid 4242) stopped itself 310 times, for 4.03 s, by calling fork at loader.py:88."
    )
    ((site,),) = (total.sites for total in report.processes[0].causes)
    assert (site.file, site.line, site.count) == ("/a/loader.py", 88, 310)


def test_each_stall_is_charged_by_itself():
    events = caused(S, S, "madvise", "python", PID) + caused(3 * S, 3 * S, "ksm", "ksmd", 50)
    report = report_on(process() + events + stall(9 * S, 2 * S) + readings(20, lambda _: {}))
    assert [(each.id, each.proven, each.cost_ns) for each in report.findings] == [
        ("host-memory-stalls", True, 3 * S),
        ("unexplained-stalls", False, 2 * S),
        ("own-call-stalls", True, S),
    ]
    totals = report.processes[0].causes
    assert [(c.cause, c.culprit_pid, c.stalls) for c in totals] == [
        ("ksm", 50, 1),
        ("madvise", PID, 1),
    ]


def test_every_cause_has_a_remedy_of_its_own_and_none_is_likely():
    advice = set()
    causes = set(CAUSES) - {"exit", "unknown"}
    for cause in causes:
        finding = only_finding(caused(S, S, cause, "other", 7))
        assert finding.proven
        assert "likely" not in finding.title + finding.evidence + finding.advice
        advice.add(finding.advice)
    assert len(advice) == len(causes)


def test_numa_balancing_is_not_the_jobs_fault():
    finding = only_finding(caused(S, S, "numa_balancing", "python", PID))
    assert finding.id == "numa-balancing"
    assert "itself" not in finding.title
    assert "not at fault" in finding.evidence


def test_an_unknown_stack_is_shown_and_not_called_proven():
    stack = "kfd_process_evict_queues __mmu_notifier_invalidate unmap_mapping_range shmem_fallocate"
    events = caused(S, S, "unknown", "cleaner", 7, stack)
    finding = only_finding(events + readings(20, lambda second: second == 1 and {"pswpout": 10**6}))
    assert (finding.id, finding.proven) == ("unexplained-stalls", False)
    assert "cleaner (7)" in finding.title
    assert "first: unmap_mapping_range, shmem_fallocate." in finding.evidence


def test_invalidations_tell_the_mapping_and_what_kept_it_going():
    events = caused(S, 3 * S, "fork", "python", PID, retries=4, mapping="/data/weights.bin")
    change = r.Invalidation(time_ns=2 * S, pid=PID, duration_ns=MS, count=9, cause="reclaim")
    events += [
        attrs.evolve(change, culprit_pid=60, culprit_name="kswapd0"),
        attrs.evolve(change, by_restore=True, count=3),
        attrs.evolve(change, time_ns=9 * S, cause="ksm", count=99),
    ]
    assert only_finding(events).evidence.endswith(
        "What was hit: /data/weights.bin. What kept it stopped: reclaim by kswapd0 (60) (9 times) "
        "and the driver's own work to bring the pages back (3 times)."
    )


def test_very_many_culprits_are_summed():
    children = (caused(n * 200 * MS, 100 * MS, "descriptor_close", "sh", n) for n in range(1, 51))
    report = report_on([event for events in children for event in events])
    totals = report.processes[0].causes
    assert (len(totals), sum(total.stalls for total in totals)) == (21, 50)
    assert "and 49 others closed an inherited GPU descriptor" in report.summary
    assert (totals[0].stalls, totals[0].culprit_pid) == (30, None)


def test_a_culprits_name_stays_text(tmp_path):
    odd = {"mapping": HOSTILE, "culprit_job": HOSTILE, "user_stack": (2**64 - 1, 5)}
    odd |= {"user_files": ("/" + HOSTILE,), "user_offsets": (-1,), "user_build_ids": (HOSTILE,)}
    path = write(tmp_path / "trace.msgpack", caused(S, S, "unknown", HOSTILE, 7, HOSTILE, **odd))
    assert "\x1b" not in cli("report", "--full", path).stdout
    (total,) = json.loads(cli("report", "--json", path).stdout)["processes"][0]["causes"]
    assert total["culprit_name"] == HOSTILE


@pytest.mark.parametrize("rise", [{"pgsteal_kswapd": 100}, {"pgsteal_kswapd": 500_000}])
def test_a_host_that_reclaims_little_or_all_the_time_is_only_a_suspect(rise):
    starts = range(5 * S, 21 * S, 400 * MS)
    events = [e for at in starts for e in stall(at, 200 * MS, "svm", retries=2)]
    finding = only_finding(events + readings(30, lambda _: rise), end=30 * S)
    assert (finding.id, finding.proven) == ("unexplained-stalls", False)
    assert "madvise" in finding.advice
    assert "reclaim on the host" in finding.advice
    assert "sudo kfd-tracer record" in finding.advice
    assert "mlock" not in finding.advice


def test_compaction_that_moved_nothing_is_still_a_suspect():
    host = readings(20, lambda second: second == 2 and {"compact_stall": 9})
    finding = only_finding(stall(S, 2 * S, retries=2) + host)
    assert finding.id == "unexplained-stalls"
    assert "compaction on the host" in finding.advice


def test_the_way_to_a_proof_is_the_one_that_the_recording_gives():
    probes = {"method": None, "has_driver": True, "cause": "it is locked", "remedy": "unlock it"}
    finding = only_finding(stall(S, S), settings={"causes": probes})
    assert finding.advice.endswith("would prove the cause, but it is locked: unlock it.")


def test_compaction_alone_does_not_ask_for_free_memory():
    compacting = {"compact_isolated": 800_000, "pgmigrate_success": 400_000}
    events = stall(11 * S, 4500 * MS, retries=3) + stall(18 * S, 5 * S, retries=3)
    events += readings(40, lambda second: 10 <= second < 24 and compacting)
    finding = only_finding(events, end=40 * S)
    assert finding.title.endswith("by memory compaction")
    assert "likely" in finding.title
    assert "free host memory" not in finding.advice.lower()


def loading(unmap_every, unmap_delay=MS):
    path = "/models/model-00001.safetensors"
    events = [r.Mapping(time_ns=0, pid=PID, address=BASE, size_bytes=4096 * MIB, path=path)]
    for number in range(450):
        start = MS + number * 11 * MS
        events += stall(start, 10 * MS, "svm")
        if number % unmap_every == 0:
            where = {"address": BASE + number * 4 * MIB, "size_bytes": 2 * MIB, "gpu_id": GPU0}
            events.append(
                r.Unmap(time_ns=start + unmap_delay, pid=PID, trigger="unmap_from_cpu", **where)
            )
    return events + readings(20, lambda _: {})


@pytest.mark.parametrize("unmap_every", [1, 10])
def test_loading_a_model_names_its_file(unmap_every):
    finding = only_finding(loading(unmap_every))
    assert finding.id == "many-short-stalls"
    assert "model-00001.safetensors" in finding.title
    assert "450 stalls" in finding.evidence
    for words in "GPU_PINNED_MIN_XFER_SIZE=4096", "MiB", "HIP 6.2 or 6.3":
        assert words in finding.advice


def test_unmaps_at_another_time_are_no_evidence():
    finding = only_finding(loading(1, unmap_delay=10 * S))
    assert finding.id == "many-short-stalls"
    assert "unknown cause" in finding.title
    assert "unmap" not in finding.evidence


def test_a_slow_restore_has_the_kernels_line():
    events = [*stall(5 * S, 4 * S, "svm", retries=30), r.KernelLog(time_ns=6 * S, text=HOGGED)]
    events += readings(20, lambda second: 5 <= second < 9 and {"pgsteal_kswapd": 90_000})
    finding = report_on(process() + events).findings[0]
    assert (finding.id, finding.kernel_log) == ("host-memory-stalls", (HOGGED,))
    assert "by reclaim" in finding.title


def test_the_kernels_line_is_shown_where_no_stall_could_be_seen():
    blind = {"kfd": {"kinds": ["throttle"], "coverage": "device"}}
    finding = only_finding([r.KernelLog(time_ns=2 * S, text=HOGGED)], settings=blind)
    assert finding.kernel_log == (HOGGED,)


def test_a_stall_that_was_never_retried_is_stuck_too():
    finding = only_finding(stall(15 * S, None, "svm") + readings(20, lambda _: {}))
    assert finding.id == "stuck-restore"
    assert "no attempt" in finding.evidence
    assert "own buffer was unmapped" in finding.advice
    proven = only_finding(caused(15 * S, None, "munmap", "python", PID, trigger="svm"))
    assert (proven.id, proven.proven) == ("stuck-restore", True)
    assert proven.title.endswith("by calling munmap")


def test_a_stall_from_before_the_trace_has_its_retries_and_the_swapping():
    times = range(MS, 10 * S - 50 * MS, 50 * MS)
    events = [r.QueueRestore(time_ns=at, pid=PID, gpu_id=GPU0, rescheduled=True) for at in times]
    report = report_on(process() + events + readings(10, lambda _: {"pswpin": 900}), end=10 * S)
    assert (ids(report), report.processes[0].retries) == (["stuck-restore"], 199)
    assert report.processes[0].stalled_ns > 9.9 * S
    assert "pswpin +9,000" in report.findings[0].evidence


def test_the_exits_at_the_end_of_a_log_are_no_stalls(tmp_path):
    def line(number, seconds, pid, flag):
        return f"{number} {int((9000 + seconds) * S)} -{pid} 3e9 {flag}\n"

    lines = [line(9, 0, 5001, 1), line("a", 3, 5001, "R"), line("a", 29.2, 5001, 0)]
    lines += [line(9, 55, 5001, 1), line(9, 335, 6000, 1), line("a", 335.02, 6000, 0)]
    (tmp_path / "events.log").write_text("".join(lines))
    done = cli("report", "--json", "--fail-if", "longest-stall>120s", tmp_path / "events.log")
    report = json.loads(done.stdout)
    assert "29.2 s" in report["summary"]
    assert report["processes"][0]["stalled_ns"] == pytest.approx(29.2 * S)
    assert "suspects" in report["findings"][0]["advice"]


@pytest.mark.parametrize(("setting", "module"), [("amdgpu.version", "amdttm"), ("x", "ttm")])
def test_an_apus_limit_is_in_the_module_that_its_driver_uses(setting, module):
    events = [*stall(S, S, "ttm"), r.HostSettings(time_ns=0, settings={setting: "6.12"})]
    finding = only_finding(events, gpus=(Gpu(gpu_id=GPU0, architecture="gfx1151"),))
    assert f"cat /sys/module/{module}/parameters/pages_limit" in finding.advice
    assert "child" in finding.title


@pytest.mark.parametrize(
    ("caller", "said", "advised"),
    [
        ("memory_reclaim", "asked for it", "memory.reclaim"),
        ("reclaim_high", "went over the memory.high", "raise the cgroup's memory.high"),
        ("memory_max_write", "lowered the memory limit", "do not lower"),
    ],
)
def test_reclaim_in_a_cgroup_is_not_always_its_limit(caller, said, advised):
    stack = f"try_to_free_mem_cgroup_pages {caller}"
    finding = only_finding(caused(S, 8 * S, "reclaim", "bash", 977, stack))
    assert said in finding.title and advised in finding.advice


def test_a_culprits_job_and_container_are_not_shared():
    where = {"culprit_container": "0123456789ab", "culprit_job": "9001"}
    report = report_on(process() + caused(S, 8 * S, "reclaim", "rsync", 977, **where))
    assert "rsync (977) in container ID of job ID" in share.render(report)


def test_a_proven_cause_is_not_gone_because_the_probes_were_off():
    before = report_on(process() + caused(S, 8 * S, "madvise", "python", PID))
    compared = comparison.to_dict(before, report_on(process() + stall(S, 8 * S)))
    assert (compared["gone"], compared["unseen"]) == ([], ["own-call-stalls"])


def test_a_reading_of_a_minute_is_no_evidence_on_a_second():
    reading = r.HostActivity(time_ns=60 * S, interval_ns=60 * S, vmstat={"pswpout": 10**6})
    report = report_on([*process(), *stall(S, S), reading], end=60 * S)
    assert report.processes[0].longest_stalls[0].host_activity is None
    assert "pswpout" not in report.findings[0].evidence
