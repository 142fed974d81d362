"""Kernel logs and stderr as people save and paste them."""

import gzip

import pytest

import tracer
from support import kernel_logs as k
from support.kernel_logs import PCI, S, report_on_text, save
from support.logs import decode
from tracer import InputError
from tracer import records as r
from tracer.logs import driver_text, kernel_text, spellings

STDERR = (
    "step 41 done\n"
    "Memory access fault by GPU node-2 (Agent handle: 0x55aa00001000) on address 0x7f3a00100000. "
    "Reason: Page not present or supervisor privilege.\n"
    "HW Exception by GPU node-2 (Agent handle: 0x55aa00001000) reason :GPU Hang\n"
)
UNTIMED = (
    "journal json-pretty",
    "journal cat",
    "journal cat -r",
    "numbered by grep, with no times",
)


def story_of(report):
    return [
        (each.id, each.pid, each.name, each.count, each.suspect, each.recovered, each.address)
        for each in report.incidents
    ]


CRASH = [
    ("vm-fault", 4242, "python", 1, "job", None, k.ADDRESS),
    ("scheduler-hang", None, None, 1, "driver", True, None),
    ("gpu-reset", None, None, 1, "driver", True, None),
]


@pytest.mark.parametrize("spelling", k.SPELLINGS)
def test_the_same_story_gives_the_same_incidents_in_every_spelling(spelling, tmp_path):
    text = k.SPELLINGS[spelling](k.crash())
    report = report_on_text(tmp_path, text)
    assert story_of(report) == CRASH
    fault, hang, _ = report.incidents
    assert (fault.access, fault.client) == ("write", "TCP")
    assert {incident.pci_address for incident in report.incidents} == {PCI}
    assert [(host.vm_faults, host.resets) for host in report.hosts] == [(1, 1)]
    assert [finding.id for finding in report.findings] == [id_ for id_, *_ in CRASH]
    if spelling in UNTIMED:
        assert fault.time_ns is hang.time_ns is None
    else:
        assert hang.time_ns - fault.time_ns == pytest.approx(2 * S, abs=S // 1000)
    assert len(decode(text)) == len(k.crash())  # and the same when it comes a byte at a time


def test_a_paste_without_the_drivers_prefixes_has_no_time_or_gpu(tmp_path):
    report = report_on_text(tmp_path, k.without_prefixes(k.crash()))
    assert story_of(report) == CRASH
    assert {(each.time_ns, each.pci_address) for each in report.incidents} == {(None, None)}
    assert (
        "shader of python (4242) wrote to 0x7f3a00100000, which is not writable" in report.summary
    )


@pytest.mark.parametrize(
    ("spelling", "unix_ns", "stamp"),
    [
        ("journal short-iso", k.STARTED_NS, "2027-01-15T08:00:00+0000"),
        ("kern.log", k.STARTED_NS, "2027-01-15T08:00:00.000000+00:00"),
        ("journal json", k.STARTED_NS, "2027-01-15T08:00:00+00:00"),
        ("journal", None, "Jan 15 08:00:00"),
        ("dmesg -T", None, "Jan 15 08:00:00 2027"),
        ("old kern.log", None, "Jan 15 08:00:00"),
        ("dmesg", None, None),
    ],
)
def test_a_missing_year_or_zone_is_not_guessed(spelling, unix_ns, stamp, tmp_path):
    report = report_on_text(tmp_path, k.SPELLINGS[spelling](k.crash()))
    assert (report.incidents[0].unix_ns, report.incidents[0].stamp) == (unix_ns, stamp)
    assert ("log-clock" in [note.id for note in report.notes]) == (unix_ns is None)


def test_a_zone_is_honoured_and_may_change(tmp_path):
    begin, end = (f"kernel: {text}" for _, text in k.reset(0)[::3])
    text = f"2026-10-25T02:59:59+02:00 n {begin}\n2026-10-25T02:00:01+01:00 n {end}\n"
    (reset,) = report_on_text(tmp_path, text).incidents
    assert (reset.unix_ns, reset.end_ns - reset.time_ns) == (1_792_889_999 * S, 2 * S)


@pytest.mark.parametrize(
    ("first", "second"),
    [("Dec 31", "Jan 01"), ("Jan 31", "Feb  1"), ("tammi 31", "helmi 01")],
)
def test_a_reset_over_midnight_lasts_seconds(first, second, tmp_path):
    begin, end = (f"n kernel: {text}" for _, text in k.reset(0)[::3])
    text = f"{first} 23:59:59 {begin}\n{second} 00:00:01 {end}\n"
    (reset,) = report_on_text(tmp_path, text).incidents
    assert (reset.recovered, reset.end_ns - reset.time_ns) == (True, 2 * S)


BOOT_LINES = [
    (-1000, "Linux version 6.12.9-amd64 (builder@example) #1 SMP"),
    (-1000, "Command line: root=/dev/vda amdgpu.cwsr_enable=0 amdgpu.noretry=-1 quiet"),
    (-995, "[drm] amdgpu version: 6.14.14"),
    *k.driver(
        -994,
        "smu driver if version = 0x0000003d, smu fw if version = 0x00000040, smu fw program = 0, "
        "smu fw version = 0x004e8000 (78.128.0)",
    ),
]


@pytest.mark.parametrize("spell", [k.dmesg, k.no_times])
def test_versions_come_from_the_boot_lines(spell, tmp_path):
    (host,) = report_on_text(tmp_path, spell(BOOT_LINES + k.crash())).hosts
    versions = host.versions
    assert (versions.kernel, versions.driver) == ("6.12.9-amd64", "6.14.14")
    assert versions.firmware == {"SMU": "78.128.0"}
    assert versions.parameters == {"amdgpu.cwsr_enable": "0"}


@pytest.mark.parametrize("newest_first", [False, True])
@pytest.mark.parametrize("mark", ["", f"-- Boot {k.BOOT_ID} --\n"])
def test_a_reset_does_not_recover_in_the_next_boot(mark, newest_first, tmp_path):
    second_boot = [(seconds + 1060, text) for seconds, text in BOOT_LINES] + k.reset(70)
    text = k.journal(k.mes_hang(0) + k.reset(1, ends=None)) + mark + k.journal(second_boot)
    lines = text.splitlines(keepends=True)
    report = report_on_text(tmp_path, "".join(reversed(lines) if newest_first else lines))
    resets = [each.recovered for each in report.incidents if each.id == "gpu-reset"]
    assert resets == [False, True]
    assert [host.versions.kernel for host in report.hosts] == [None, "6.12.9-amd64"]


def test_dmesg_that_starts_again_from_zero_is_another_boot(tmp_path):
    report = report_on_text(tmp_path, k.dmesg(k.crash(500) + k.crash(0)))
    assert story_of(report) == CRASH * 2
    assert len(report.hosts) == 2


def test_the_hosts_of_a_central_syslog_stay_apart(tmp_path):
    lines = k.journal(k.crash()).splitlines(keepends=True)
    report = report_on_text(tmp_path, "".join(n + n.replace("node1", "node2") for n in lines))
    assert [(host.host, host.resets) for host in report.hosts] == [("node1", 1), ("node2", 1)]
    assert report.findings[0].title.startswith("node1: ")


def test_a_long_reversed_log_is_read_in_bounded_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr(kernel_text, "MAX_REVERSED", 40)
    story = [line for hour in range(6) for line in k.crash(3600 * hour)]
    report = report_on_text(tmp_path, k.journal_iso(story[::-1]))
    assert story_of(report) == CRASH * 6
    hours = [(each.unix_ns - k.STARTED_NS) // (3600 * S) for each in report.incidents[::3]]
    assert hours == [0, 1, 2, 3, 4, 5]


def test_a_rotated_and_compressed_log_is_one_log(tmp_path):
    story = k.crash()
    save(tmp_path, gzip.compress(k.journal(story[:4]).encode()), "kern.log.2.gz")
    save(tmp_path, k.journal(story[4:17]).encode("utf-16"), "kern.log.1")
    save(tmp_path, k.journal(story[17:]), "kern.log")
    assert story_of(k.report_on_files(tmp_path)) == CRASH


def test_the_lines_that_matter_are_found_far_into_a_journal(tmp_path):
    noise = "Jan 15 07:00:00 node1 cron[7]: 3 1 jobs ran\n" * 50_000
    report = report_on_text(tmp_path, noise + k.journal(k.crash()) + noise)
    assert story_of(report) == CRASH


@pytest.mark.parametrize(
    ("story", "said"),
    [
        (k.driver(0, "SMU is initialized successfully!", "MODE2 reset"), "in 2 lines from the"),
        ([(0, "usb 1-1: new device")], "has no line from the amdgpu driver"),
        (k.driver(0, "[drm] *ERROR* [CRTC:72:crtc-0] flip_done timed out"), "in 1 line from"),
    ],
    ids=["a healthy driver", "no driver", "display noise"],
)
def test_a_kernel_log_with_nothing_wrong_says_so(story, said, tmp_path):
    report = report_on_text(tmp_path, k.journal(story))
    assert report.summary.startswith("Nothing is wrong in this kernel log")
    assert said in report.summary
    assert report.findings == report.incidents == ()
    assert (report.hosts[0].resets, report.hosts[0].throttles) == (0, None)


def test_a_complaint_that_we_do_not_know_is_no_all_clear(tmp_path):
    story = k.driver(0, "Illegal opcode in command stream")
    report = report_on_text(tmp_path, k.dmesg(story))
    assert "but has 1 other complaint from the driver" in report.summary
    (note,) = [note for note in report.notes if note.id == "unexplained-log-lines"]
    assert note.kernel_log == (story[0][1],)


@pytest.mark.parametrize("prefix", ["", "[rank3]: ", "2027-01-15 08:00:00,123 ERROR 50%|## | "])
def test_the_runtimes_stderr_is_found_inside_a_jobs_log(prefix, tmp_path):
    text = "".join(prefix + line for line in STDERR.splitlines(keepends=True))
    report = report_on_text(tmp_path, "Command line: train.py --key 1\n3 100\n" + text)
    fault, reset = report.findings
    assert fault.title.startswith("GPU node 2 faulted on 0x7f3a00100000, which is not mapped")
    assert "Page not present" in fault.evidence
    assert "journalctl -k" in fault.advice
    assert "hung" in reset.title
    assert [(each.suspect, each.recovered) for each in report.incidents] == [(None, None)] * 2
    assert all(
        line.startswith(("Memory", "HW")) for each in report.incidents for line in each.lines
    )


def test_a_hang_that_every_rank_reports_is_one_reset_of_each_gpu(tmp_path):
    line = "HW Exception by GPU node-{} (Agent handle: 0x55aa0000{}000) reason :GPU Hang\n"
    text = "".join(line.format(node, rank) for rank, node in enumerate([2, 2, 3, 2]))
    assert report_on_text(tmp_path, text).hosts[0].resets == 2


@pytest.mark.parametrize(
    ("error", "id_"),
    [
        ("error : HSA_STATUS_ERROR_MEMORY_APERTURE_VIOLATION: Beyond. code: 0x29", "vm-fault"),
        ("error : HSA_STATUS_ERROR_EXCEPTION: A trap. code: 0x1016", "queue-error"),
    ],
)
def test_an_aborted_queue_names_its_kernel(error, id_, tmp_path):
    text = f":0:rocdevice.cpp :2992: 40 us:  Callback: Queue 0x7d80 aborting with {error}\n"
    (finding,) = report_on_text(tmp_path, text + "Kernel Name: _Z4gemmPf\n").findings
    assert finding.id == id_
    assert "kernel _Z4gemmPf" in finding.evidence


def test_the_runtime_and_the_kernel_tell_of_one_fault_in_a_journal(tmp_path):
    said = "".join(f"Jan 15 08:00:02 node1 app[4242]: {line}\n" for line in STDERR.splitlines())
    report = report_on_text(tmp_path, k.journal(k.crash()) + said)
    assert story_of(report) == CRASH


def test_only_the_lines_that_matter_become_records(tmp_path):
    kept = [
        "[drm] VRAM is lost due to GPU reset!",
        "[TTM] Buffer eviction failed",
        "Out of memory: Killed process 7 (python) total-vm:1kB",
        "INFO: task python:7 blocked for more than 120 seconds.",
    ]
    dropped = ["usb 1-1: new device", "[drm] Initialized i915", "audit: comm=GPU reset begin!"]
    with tracer.read(save(tmp_path, k.dmesg([(0, text) for text in dropped + kept]))) as log:
        assert [record.text for record in log.records(r.KernelLog)] == kept


@pytest.mark.parametrize(
    "text",
    [
        "root:x:0:0:root:/root:/bin/bash\n",
        "Linux version 6.12.9 (builder@example) #1 SMP\n",
        "I use the amdgpu driver.\nProcess foo pid 12 has ended\n",
        "[    12.345] (II) AMDGPU(0): amdgpu is loaded\n",
        "Jan 15 08:00:00 node1 sudo[9]: COMMAND=/sbin/modprobe amdgpu\n",
        '{"MESSAGE": 7}\n{"MESSAGE": "x"}\n',
    ],
)
def test_any_other_file_is_refused_with_what_we_do_read(text, tmp_path):
    with pytest.raises(InputError) as refusal:
        report_on_text(tmp_path, text)
    for kind in "kfd-tracer record", "journalctl -k", "stderr", "HSA_SVM_PROFILE":
        assert kind in refusal.value.remedy


def test_an_empty_journal_suggests_sudo(tmp_path):
    with pytest.raises(InputError, match="no entries: run it with sudo"):
        report_on_text(tmp_path, "-- No entries --\n")


def test_amd_smi_output_is_refused_by_name(tmp_path):
    text = "EVENT LISTENING:\n\nPress q and hit ENTER.\nGPU: 0\n    EVENT: PAGE_FAULT_START\n"
    with pytest.raises(InputError, match="amd-smi event, which cuts addresses to 32 bits"):
        report_on_text(tmp_path, text)


@pytest.mark.parametrize("line", ["\n", "#\n", "x\n"], ids=["blank", "comment", "short"])
def test_lines_that_are_not_ours_are_not_looked_at_one_by_one(line, tmp_path, monkeypatch):
    looked_at = []
    for module, name in (driver_text, "tidy"), (spellings, "parse"):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda raw, real=real: looked_at.append(1) or real(raw))
    with pytest.raises(InputError):
        report_on_text(tmp_path, line * (1 << 20))
    assert len(looked_at) <= driver_text.MAX_WAITING + kernel_text.CLOSE_LOOK_LINES


@pytest.mark.parametrize(
    ("opening", "prefix", "is_assumed"),
    [
        ("# start 2027-01-15T08:59:00\n", "09:00:00.000000 0000:0a:00.0", True),
        ("", "2027-01-15 09:00:00,000 INFO", True),
        ("", "2027-01-15T08:00:00Z", False),
        ("", "1800000000.000000", False),
    ],
)
def test_a_log_of_driver_lines_is_dated_by_its_own_clock(
    opening, prefix, is_assumed, an_hour_east, tmp_path
):
    text = f"{opening}{prefix} 9 9065000000000 -5001 3e9 1\n{prefix} a 9095000000000 -5001 3e9\n"
    report = report_on_text(tmp_path, text)
    assert (report.hosts[0].start_ns, report.hosts[0].start_unix_ns) == (9065 * S, k.STARTED_NS)
    assert ("log-clock" in [note.id for note in report.notes]) == is_assumed


@pytest.mark.parametrize("prefix", ["Jan 15 08:00:00 node1 reader[7]:", "08:00:00.000000"])
def test_a_log_of_driver_lines_with_no_year_has_no_date(prefix, tmp_path):
    report = report_on_text(tmp_path, f"{prefix} 9 9065000000000 -5001 3e9 1\n")
    assert report.hosts[0].start_unix_ns is None
