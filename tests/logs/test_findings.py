"""What the report makes of incidents: the story, the evidence, and whose fault it was."""

import attrs
import pytest

from support import kernel_logs as k
from support.kernel_logs import ADDRESS, GPU_ID, PCI, recorded
from support.recordings import write
from support.report import MIB, MS, PID, S, fault, host, ids, kernel, process, stall
from tracer import Gpu
from tracer import records as r
from tracer.views.report.background import incident_text

VM_FAULT = r.VmFault(time_ns=5 * S, gpu_id=GPU_ID, tid=PID, name="python")


@pytest.fixture
def report_on(tmp_path):
    def report(records, *others, **fields):
        selection = {"pids": fields.pop("pids")} if "pids" in fields else {}
        records = sorted(records, key=lambda record: record.time_ns or 0)
        path = write(tmp_path / "trace.msgpack", records, k.live_header(**fields))
        return k.report_on_files(path, *others, **selection)

    return report


def text_of(finding):
    return f"{finding.title}. {finding.evidence} {finding.advice}"


def reset(time_ns, cause, gpu_id=GPU_ID, *, sequence=1, ends=True):
    events = [r.ResetStart(time_ns=time_ns, gpu_id=gpu_id, sequence=sequence, cause=cause)]
    if ends:
        events.append(r.ResetEnd(time_ns=time_ns + 240 * MS, gpu_id=gpu_id, sequence=sequence))
    return events


def test_the_first_failure_leads_and_tells_what_followed(report_on):
    report = report_on(recorded(k.crash(5)))
    assert ids(report) == ["vm-fault", "scheduler-hang", "gpu-reset"]
    assert report.summary == (
        f"On GPU {PCI}, a shader of python (4242) wrote to 0x7f3a00100000, which is not writable; "
        "then the GPU was reset, and recovered."
    )
    first, hang, _ = report.findings
    assert "2 s later, its scheduler stopped answering; then the GPU was reset" in first.evidence
    assert "not the job's fault" not in hang.evidence
    assert first.kernel_log == tuple(text for _, text in k.fault(5))
    assert report.incidents[0].unix_ns == k.STARTED_NS + 5 * S


def test_the_logs_order_holds_where_its_clock_runs_late(report_on):
    report = report_on(reset(6900 * MS, "MES hang") + recorded(k.mes_hang(7) + k.reset(7.001)))
    assert ids(report) == ["scheduler-hang", "gpu-reset"]


def test_a_fault_on_gfx10_is_only_in_the_log(report_on):
    gpus = (attrs.evolve(k.GPUS[0], architecture="gfx1030"),)
    report = report_on(recorded(k.fault(5, write=False)), gpus=gpus)
    (incident,) = report.incidents
    assert (incident.time_ns, incident.pid, incident.access) == (5 * S, PID, "read")
    assert report.hosts[0].vm_faults == 1
    assert report_on([], gpus=gpus).hosts[0].vm_faults == 0
    blind = {"kfd": {"coverage": "all"}, "context": {"kernel_log": False}}
    assert report_on([], gpus=gpus, settings=blind).hosts[0].vm_faults is None


def test_a_ring_timeout_names_the_limit(report_on):
    report = report_on(recorded(k.ring_timeout(5)))
    (finding,), (incident,) = report.findings, report.incidents
    assert f"server (4242) timed out on ring comp_1.1.0 of GPU {PCI}" in finding.title
    assert "amdgpu.lockup_timeout" in finding.advice
    assert (incident.recovered, report.hosts[0].resets) == (True, 0)


def test_a_timeout_after_a_fault_is_not_mended_by_a_longer_limit(report_on):
    _, timeout = report_on(recorded(k.fault(5) + k.ring_timeout(15))).findings
    assert "will not help" in timeout.advice


def test_failed_mappings_are_one_finding(report_on):
    text = "SVM mapping failed, exceeds resident system memory limit"
    report = report_on(
        recorded([line for n in range(20) for line in k.driver(5 + n, text, pci=None)])
    )
    assert [(each.id, each.time_ns, each.count) for each in report.incidents] == [
        ("svm-limit", 5 * S, 20)
    ]
    assert "limit on resident host memory (20 times)" in report.summary


def test_an_oversubscribed_runlist_counts_the_processes(report_on):
    text = "Runlist is getting oversubscribed. Expect reduced ROCm performance."
    records = recorded(k.driver(2, text, pci=None))
    for pid in 1, 2, 3:
        records += [
            *process(pid=pid),
            r.ProcessCounters(time_ns=0, pid=pid, gpu_id=GPU_ID, faults=0),
        ]
    (finding,) = report_on(records).findings
    assert "too many queues" in finding.title
    assert "3 processes" in finding.evidence


def test_slow_restores_are_said_without_the_drivers_events(report_on):
    line = "workqueue: svm_range_restore_work [amdgpu] hogged CPU for >10000us {} times, consider"
    report = report_on(recorded([(2, line.format(35)), (9, line.format(65539))]))
    (finding,) = report.findings
    assert "65,539 times since boot" in finding.title
    assert len(finding.kernel_log) == 2


def test_slow_restores_join_the_finding_about_their_stalls(report_on):
    line = "workqueue: svm_range_restore_work [amdgpu] hogged CPU for >10000us {} times, consider"
    log = recorded([(2, line.format(35)), (4, line.format(67))])
    report = report_on([*stall(S, 5 * S, retries=40), *log])
    (finding,) = report.findings
    assert finding.cost_ns == 5 * S and finding.kernel_log == (line.format(67),)
    (incident,) = report.incidents
    assert incident_text(incident, with_host=False).endswith("67 times since boot.")


def test_a_fault_of_the_firmware_is_not_blamed_on_a_kernel(report_on):
    report = report_on([VM_FAULT, *recorded(k.fault(5, client="CPF", walker_error=1))])
    assert report.incidents[0].suspect == "driver"
    assert "Suspect the firmware or the driver" in report.findings[0].evidence
    assert "past a buffer" not in text_of(report.findings[0])


@pytest.mark.parametrize(
    ("story", "settings", "advice"),
    [
        (k.fault(5, client="CPF", walker_error=1), {"firmware.MES": "0x83"}, "This host has MES"),
        (k.fault(5, client="CPF", walker_error=1), {"firmware.MES": "0x80"}, "Update the kernel"),
        (k.mes_hang(5), {"firmware.MES": "0x83"}, "This host has MES"),
        (k.mes_hang(5), {"amdgpu.cwsr_enable": "0"}, "No remedy is confirmed"),
    ],
)
def test_the_advice_knows_the_hosts_versions(story, settings, advice, report_on):
    report = report_on([r.HostSettings(time_ns=0, settings=settings), *recorded(story)])
    assert report.findings[0].advice.startswith(advice)


def test_a_fault_with_no_log_has_no_established_cause(report_on):
    report = report_on([VM_FAULT])
    assert report.incidents[0].suspect is None
    assert "not established" in report.findings[0].evidence
    assert "journalctl -k" in report.findings[0].advice


def unmaps(trigger, *, address=ADDRESS & -(2 * MIB), pid=PID):
    times = range(5 * S - 100 * MS, 5 * S - 11 * MS, 8 * MS)
    what = {"pid": pid, "address": address, "size_bytes": 2 * MIB, "trigger": trigger}
    return [r.Unmap(time_ns=t, gpu_id=gpu_id, **what) for t in times for gpu_id in (GPU_ID, 7)]


COPY_FAULT = k.fault(5, client="SDMA0", write=False)
COMPACTION = host(8 * S, (4900 * MS, {"compact_stall": 10}))


@pytest.mark.parametrize("log", ["recorded", "saved"])
def test_unmaps_of_the_address_just_before_are_evidence(log, report_on, tmp_path):
    records = [*unmaps("mmu_notify"), VM_FAULT, *COMPACTION]
    if log == "recorded":
        report = report_on(records + recorded(COPY_FAULT))
    else:
        report = report_on(records, k.save(tmp_path, k.journal_iso(COPY_FAULT)))
    (finding,) = report.findings
    assert (
        "12 unmaps of the 2 MiB with that address, the last 12 ms before, while the host compacted"
        in finding.evidence
    )
    assert "HSA_XNACK=0" in finding.advice
    assert [each.suspect for each in report.incidents] == ["driver"]


def test_a_process_that_unmapped_the_address_itself_is_the_suspect(report_on):
    report = report_on(unmaps("unmap_from_cpu") + recorded(COPY_FAULT))
    assert "by the process itself" in report.findings[0].evidence
    assert report.incidents[0].suspect == "job"


@pytest.mark.parametrize("others", [{"address": 0}, {"pid": 77}])
def test_other_unmaps_are_neither_evidence_nor_denied(others, report_on):
    report = report_on(unmaps("mmu_notify", **others) + recorded(COPY_FAULT))
    assert "unmap" not in report.findings[0].evidence
    assert "no other event" not in report.findings[0].evidence
    assert report.incidents[0].suspect is None


@pytest.mark.parametrize(
    ("lines", "cause", "remedy"),
    [
        (k.mes_hang(10.1), "MES hang", "amdgpu.cwsr_enable=0"),
        (k.hws_hang(10.1), "HWS hang", "No remedy is confirmed"),
        ([], "MES hang", "amdgpu.cwsr_enable=0"),
    ],
    ids=["MES", "HWS", "only the event"],
)
def test_a_scheduler_that_never_answered_is_not_the_jobs_fault(lines, cause, remedy, report_on):
    records = process() + stall(8 * S, None, "svm", gpus=[GPU_ID]) + recorded(lines)
    records += [*reset(10_101 * MS, cause), r.ProcessExit(time_ns=11 * S, pid=PID)]
    finding, *others = report_on(records).findings
    assert {other.id for other in others} <= {"gpu-reset"}
    assert (
        "2.1 s earlier the driver had asked it to stop the queues of python (4242)"
        in finding.evidence
    )
    assert "never answered" in finding.evidence
    assert "not the job's fault" in finding.evidence
    assert remedy in finding.advice
    assert "never finishes" not in text_of(finding)


def test_a_stall_that_was_stuck_long_before_a_reset_keeps_its_finding(report_on):
    records = process() + stall(S, None, "svm", gpus=[GPU_ID]) + reset(30 * S, "MES hang")
    found = report_on([*records, r.ProcessExit(time_ns=31 * S, pid=PID)]).findings
    assert "stuck-restore" in [finding.id for finding in found]


def test_an_eviction_that_was_answered_is_not_called_unanswered(report_on):
    records = stall(8 * S, S, "svm", gpus=[GPU_ID]) + recorded(k.mes_hang(10))
    assert "earlier" not in report_on(records).findings[0].evidence


def test_a_fault_says_what_led_up_to_it_and_which_kernel_ran(report_on):
    def on_our_gpu(records):
        return [attrs.evolve(record, gpu_id=GPU_ID) for record in records]

    near = r.KernelLog(time_ns=19 * S, text="amdgpu: something that we do not know")
    records = [r.KernelLog(time_ns=0, text="amdgpu: long ago"), near]
    records += [attrs.evolve(VM_FAULT, time_ns=19 * S), *stall(12 * S, 10 * MS, gpus=[GPU_ID])]
    records += on_our_gpu(fault(0, ADDRESS) + fault(18 * S, ADDRESS))
    records += on_our_gpu(kernel(S, S, "done") + kernel(18 * S, None, "spin", dispatch_id=2))
    first, second = report_on(records + reset(21 * S, "job hang", ends=False)).findings[:2]
    assert "In the 10 s before: 1 stall and 1 page fault." in first.evidence
    assert "Kernel spin had begun, and never finished" in first.evidence
    assert first.kernel_log == (near.text,)
    assert second.title == f"GPU {PCI} was reset (job hang), and no recovery was seen"
    assert "It recovered after 240 ms" in report_on(reset(S, "job hang")).findings[0].evidence


def test_three_resets_say_which_gpu_did_not_recover(report_on):
    gpus = tuple(Gpu(gpu_id=n, pci_address=f"0000:0{n}:00.0") for n in (1, 2, 3))
    records = [e for n in (1, 2, 3) for e in reset(n * 3600 * S, "job hang", n, ends=n > 1)]
    report = report_on(records, gpus=gpus)
    (finding,) = report.findings
    assert finding.title == (
        "3 GPUs were reset (job hang), and no recovery was seen of GPU 0000:01:00.0"
    )
    assert "It recovered" not in finding.evidence
    assert "no longer shows GPU 0000:01:00.0," in finding.advice
    assert report.hosts[0].resets == 3
    assert [each.recovered for each in report.incidents] == [False, True, True]


def test_eight_files_of_one_boot_see_one_reset(tmp_path):
    records = [VM_FAULT, *recorded(k.crash(5)), *reset(7 * S, "MES hang")]
    paths = [
        write(
            tmp_path / f"rank{rank}.msgpack",
            [attrs.evolve(each, time_ns=each.time_ns + rank * MS) for each in records],
            k.live_header(),
        )
        for rank in range(8)
    ]
    report = k.report_on_files(*paths)
    assert [(each.resets, each.vm_faults) for each in report.hosts] == [(1, 1)]
    assert [(each.count, each.recovered) for each in report.incidents] == [
        (1, None),
        (1, True),
        (1, True),
    ]


@pytest.mark.parametrize(
    ("line", "remedy"),
    [
        ("1 uncorrectable hardware errors detected in umc block", f"Take GPU {PCI} out of service"),
        ("1 correctable hardware errors detected in umc block", "Nothing is needed"),
        ("SMU: I'm not done with your previous command", f"off and on, since GPU {PCI}"),
    ],
)
def test_the_gpu_to_act_on_is_named(line, remedy, tmp_path):
    (finding,) = k.report_on_text(tmp_path, k.dmesg(k.driver(1, line))).findings
    assert remedy in finding.advice


def test_what_did_the_job_no_harm_is_listed_but_is_no_finding(report_on):
    story = k.driver(1, "1 correctable hardware errors detected in umc block")
    story += [(2, "Out of memory: Killed process 77 (chrome) total-vm:1kB")]
    report = report_on(process() + recorded(story))
    assert ([each.id for each in report.incidents], ids(report)) == (
        ["hardware-error", "oom-kill"],
        [],
    )
    ours = [(2, "Out of memory: Killed process 4242 (python) total-vm:1kB")]
    assert ids(report_on(process() + recorded(ours))) == ["oom-kill"]


def test_a_complaint_that_we_do_not_know_stands_in_the_way_of_an_all_clear(report_on):
    summary = report_on(recorded(k.driver(1, "Illegal opcode in command stream"))).summary
    assert "has 1 other complaint from the driver" in summary
    assert report_on([]).summary.startswith("Nothing here explains a slowdown")


def test_another_processes_fault_is_left_out_of_a_narrowed_report(report_on):
    records = process() + stall(S, MS, gpus=[GPU_ID]) + recorded(k.fault(5, pid=77) + k.reset(900))
    report = report_on(records, pids=[PID])
    assert [each.id for each in report.incidents] == ["gpu-reset"]
    assert report.hosts[0].vm_faults == 0


@pytest.mark.parametrize(
    "spelling", ["journal short-iso", "journal", "dmesg -T", "dmesg", "journal cat"]
)
@pytest.mark.parametrize("has_lines", [False, True], ids=["unprivileged", "root"])
def test_a_log_merges_with_a_recording_of_the_same_time(
    spelling, has_lines, report_on, tmp_path, utc
):
    records = [VM_FAULT, *reset(7 * S, "MES hang"), *host(10 * S)]
    records += recorded(k.crash(5)) if has_lines else []
    earlier = k.driver(-900, "SMU is initialized successfully!")
    log = k.save(tmp_path, k.SPELLINGS[spelling](earlier + k.crash(5)))
    report = report_on(k.after_boot(records), log, start_ns=k.BOOTED_AT * S)
    assert [(h.host, h.resets, h.vm_faults, h.duration_ns) for h in report.hosts] == [
        ("node1", 1, 1, 10 * S)
    ]
    assert sorted(ids(report)) == ["gpu-reset", "scheduler-hang", "vm-fault"]
    first = report.incidents[0]
    assert (first.address, first.suspect, first.unix_ns) == (ADDRESS, "job", k.STARTED_NS + 5 * S)
    said = " ".join(f"{note.title} {note.evidence}" for note in report.notes)
    assert ("assumed" in said or "was taken to be" in said) == (spelling != "journal short-iso")


def test_a_log_of_another_host_or_an_earlier_boot_stays_apart(report_on, tmp_path):
    elsewhere = k.journal_iso(k.crash(5)).replace("node1", "node2")
    for text in elsewhere, k.journal_iso(k.crash(-86400)):
        report = report_on([VM_FAULT], k.save(tmp_path, text))
        assert sorted(host.vm_faults for host in report.hosts) == [1, 1]


def test_a_jobs_stderr_completes_a_recorded_fault(report_on, tmp_path):
    text = "Memory access fault by GPU node-2 (Agent handle: 0x1) on address 0x5000. Reason: X.\n"
    report = report_on([VM_FAULT], k.save(tmp_path, text))
    assert [(each.pid, each.address, each.count) for each in report.incidents] == [(PID, 0x5000, 1)]
    assert [host.vm_faults for host in report.hosts] == [1]


def test_versions_are_shown_apart_from_the_settings(report_on):
    settings = {
        "amdgpu.noretry": "-1",
        "amdgpu.cwsr_enable": "0",
        "firmware.MES": "0x83",
        "version.runtime": "HIP 7.2.4",
    }
    (found,) = report_on([r.HostSettings(time_ns=0, settings=settings)], tracer_version="1.2").hosts
    assert attrs.asdict(found.versions) == {
        "kernel": "6.18.0",
        "driver": "the kernel's own",
        "firmware": {"MES": "0x83"},
        "runtime": "HIP 7.2.4",
        "tracer": "1.2",
        "parameters": {"amdgpu.cwsr_enable": "0"},
    }
    assert list(found.settings) == ["amdgpu.noretry", "amdgpu.cwsr_enable"]
