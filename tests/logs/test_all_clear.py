"""Logs that show trouble never get an all-clear, and the worst of it leads."""

import pytest

from support import cli
from support import kernel_logs as k
from support.kernel_logs import PCI, driver, report_on_text
from support.report import ids
from tracer import InputError

STDERR = (
    "Memory access fault by GPU node-2 (Agent handle: 0x55aa00001000) on address 0x7f3a00100000. "
    "Reason: Page not present or supervisor privilege."
)
HANG = "HW Exception by GPU node-2 (Agent handle: 0x55aa00001000) reason :GPU Hang"
OOPS = [
    "BUG: kernel NULL pointer dereference, address: 0000000000000008",
    "Oops: 0000 [#1] PREEMPT SMP NOPTI",
    "CPU: 3 UID: 0 PID: 777 Comm: python3 Not tainted 6.12.1 #1",
]
FRAME = " kfd_ioctl+0x2a/0x500 [amdgpu]"
HUNG = "INFO: task python:55 blocked for more than 120 seconds."
RING = "ring comp_1.1.0 timeout, signaled seq=1, emitted seq=3"


def at(seconds, *texts):
    return [(seconds, text) for text in texts]


@pytest.mark.parametrize("spell", [k.dmesg, k.journal])
@pytest.mark.parametrize(
    ("lines", "said"),
    [
        ([*OOPS, "RIP: 0010:svm_range_set_attr+0x12/0x100 [amdgpu]", FRAME], "(an oops)"),
        ([*OOPS[1:], "RIP: 0010:__list_add_valid+0x1a/0xa0", FRAME], "(an oops)"),
        (["watchdog: BUG: soft lockup - CPU#3 stuck for 26s! [python3:777]", FRAME], "for 26 s"),
    ],
)
def test_a_crash_in_the_driver_is_found_far_into_a_log(tmp_path, spell, lines, said):
    noise = at(0, *["usb 1-1: new device"] * 3000)
    (incident,) = report_on_text(tmp_path, spell(noise + at(1, *lines))).incidents
    assert (incident.id, incident.pid, incident.count) == ("driver-crash", 777, 1)
    assert said in incident.description


def test_a_crash_elsewhere_is_no_incident_and_no_all_clear(tmp_path):
    report = report_on_text(tmp_path, k.dmesg(at(1, *OOPS, " nfs_wait+0x1/0x2 [nfs]")))
    assert (report.incidents, "the kernel crashed or locked up" in report.summary) == ((), True)


@pytest.mark.parametrize(
    "text",
    [
        f"amdgpu {PCI}: amdgpu: ASIC reset failed with error, -62 for drm dev, {PCI}",
        f"amdgpu {PCI}: amdgpu: Ring gfx_0.0.0 reset failed",
        f"amdgpu {PCI}: [drm] device wedged, needs recovery",
        f"amdgpu {PCI}: Unable to change power state from D3cold to D0, device inaccessible",
        "amdgpu: Failed to resume KFD",
        "kfd kfd: amdgpu: skipped device 1002:67df, PCI rejects atomics 730<0",
        "WARNING: CPU: 3 PID: 7 at kfd_process.c:12 kfd_process_evict_queues+0x1/0x2 [amdgpu]",
    ],
)
def test_a_failure_whose_first_line_is_missing(tmp_path, text):
    report = report_on_text(tmp_path, k.dmesg(at(1, text)))
    assert report.findings or "1 other complaint" in report.summary


def test_a_hung_task_has_its_own_stack_in_either_order(tmp_path):
    lines = k.journal(at(1, HUNG, "Call Trace:", FRAME)).splitlines()
    assert ids(report_on_text(tmp_path, "\n".join(reversed(lines)))) == ["hung-task"]
    warning = "WARNING: CPU: 1 PID: 7 at dc_link.c:1 dc_link_x+0x1/0x2 [amdgpu]"
    assert ids(report_on_text(tmp_path, k.dmesg(at(1, HUNG, warning, FRAME)))) == []


@pytest.mark.parametrize(
    "text",
    ["2026-01-02 10:00:00 INFO Selected kernel: flash_attn\n", "[12345.678901] epoch 1\nError\n"],
)
def test_a_jobs_log_is_not_a_healthy_kernel_log(tmp_path, text):
    with pytest.raises(InputError, match="has no driver line or kernel log"):
        report_on_text(tmp_path, text)


def test_the_last_timeout_of_a_burst_says_how_it_ended(tmp_path):
    story = driver(1, RING, " Process a pid 5 thread a pid 5", "Ring comp_1.1.0 reset succeeded")
    story += driver(9, RING, " Process b pid 6 thread b pid 6", "Ring comp_1.1.0 reset failed")
    (incident,) = report_on_text(tmp_path, k.dmesg(story)).incidents
    assert incident.description == (
        f"Work of a (5) and others timed out on ring comp_1.1.0 of GPU {PCI} (2 times), and "
        "resetting the ring failed"
    )


def test_a_failed_reset_leads_even_if_the_runtime_only_saw_a_hang(tmp_path):
    story = at(0, "Out of memory: Killed process 9 (chrome) total-vm:1kB")
    text = k.journal(story + driver(900, "GPU reset begin!", "GPU reset(1) failed"))
    text += text.splitlines()[-1].partition("kernel:")[0] + f"app[7]: {HANG}\n"
    assert report_on_text(tmp_path, text).summary.endswith("was reset, and did not recover.")


@pytest.mark.parametrize("layout", ["two files", "before", "after"])
def test_a_crash_in_the_stderr_and_in_the_kernel_log_counts_once(tmp_path, layout):
    log = k.dmesg(k.crash(5) + at(500, "usb 1-1: new device"))
    texts = {"two files": [STDERR, log], "before": [f"{STDERR}\n{log}"], "after": [log + STDERR]}
    paths = [k.save(tmp_path, text, f"{n}.log") for n, text in enumerate(texts[layout])]
    report = k.report_on_files(*paths)
    assert [(host.vm_faults, host.resets) for host in report.hosts] == [(1, 1)]
    assert "a shader of python (4242)" in report.summary


@pytest.mark.parametrize(
    ("boot", "advised"),
    [
        ("Command line: root=/dev/sda amdgpu.lockup_timeout=120000", "which is 120000"),
        ("Linux version 6.12.1 (a@b) #1", "above this kernel's 60 s"),
        ("Linux version 7.3.0 (a@b) #1", "amdgpu.lockup_timeout=60000"),
    ],
)
def test_the_time_limit_that_is_advised_is_longer_than_the_one_in_force(tmp_path, boot, advised):
    (finding,) = report_on_text(tmp_path, k.dmesg(at(0, boot) + driver(9, RING))).findings
    assert advised in finding.advice


@pytest.mark.parametrize("hosts", [("10.1.2.3", "10.1.2.4"), ("JOHN", "MARY")])
def test_hosts_with_unusual_names_stay_apart(tmp_path, hosts):
    text = "".join(
        f"Aug 16 21:15:49 {host} kernel: amdgpu {PCI}: amdgpu: {RING}\n" for host in hosts
    )
    assert tuple(each.host for each in report_on_text(tmp_path, text).incidents) == hosts


def test_sharing_leaves_out_the_files_name_and_the_rest_of_the_jobs_line(tmp_path):
    k.save(tmp_path, f"{STDERR}srun: error: node17: task 0\n", "jsmith.err")
    k.save(tmp_path, k.journal(k.crash(5)))
    shared = cli("report", "--share", "jsmith.err", "kernel.log", cwd=tmp_path).stdout
    assert STDERR in shared and "PATH was taken to be from" in shared
    assert "jsmith" not in shared and "node17" not in shared


@pytest.mark.parametrize(
    "first",
    [
        "general protection fault, probably for non-canonical address 0xdead01: 0000 [#1] SMP",
        "divide error: 0000 [#1] PREEMPT SMP NOPTI",
        "watchdog: Watchdog detected hard LOCKUP on cpu 3",
        "rcu: INFO: rcu_preempt self-detected stall on CPU",
        "BUG: scheduling while atomic: python/4242/0x00000002",
        "",
    ],
)
@pytest.mark.parametrize("noise", [0, 3000])
def test_no_stack_of_the_drivers_gets_an_all_clear(tmp_path, first, noise):
    story = at(0, *["usb 1-1: new device"] * noise) + at(1, first, FRAME, FRAME)
    report = report_on_text(tmp_path, k.dmesg(story))
    is_known = "[#1]" in first or (not noise and ("LOCKUP" in first or "rcu" in first))
    assert ids(report) == ["driver-crash"] * is_known
    assert is_known or "has 1 other complaint" in report.summary


def test_a_ring_that_could_not_be_reset_and_a_gpu_that_could(tmp_path):
    begin = "GPU reset begin!"
    story = driver(1, RING, "Ring comp_1.1.0 reset failed", begin, begin, "GPU reset(1) succeeded!")
    report = report_on_text(tmp_path, k.dmesg(story))
    assert report.summary.endswith(
        "resetting the ring failed; then the GPU was reset, and recovered."
    )
    assert report.hosts[0].resets == 1


def test_two_logs_of_one_boot_count_once(tmp_path):
    paths = [k.save(tmp_path, k.journal(k.crash(5)), name) for name in ("a.log", "b.log")]
    assert len(k.report_on_files(*paths).incidents) == 3


@pytest.mark.parametrize(("date", "resets"), [("15T08:00:01", 1), ("20T08:00:01", 2)])
def test_a_dated_hang_in_the_stderr_is_only_the_reset_of_its_own_time(tmp_path, date, resets):
    lines = {0: "GPU reset begin!", 2: "GPU reset(1) succeeded!"}
    prefix = "2027-01-15T08:00:0{}+00:00 node1 kernel: amdgpu " + PCI + ": amdgpu: "
    log = k.save(tmp_path, "".join(f"{prefix.format(s)}{text}\n" for s, text in lines.items()))
    stderr = k.save(tmp_path, f"2027-01-{date}+00:00 {HANG}\n", "job.err")
    assert [host.resets for host in k.report_on_files(stderr, log).hosts] == [resets]
