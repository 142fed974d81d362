"""The runtime's HSA_SVM_PROFILE log. Its lines are constructed, in the form HSA 7.2.4 writes."""

import attrs
import pytest

from support import kernel_logs as k
from support.logs import decode, parse
from support.recordings import write
from tracer import records as r

GPU = "GPU0(0x56036a672e90)"
RANGE = "[0x7f3b5cc00000, 0x7f3b5cdfffff]"
# Each event as the driver wrote it, and as the runtime rewords it.
EVENTS = [
    ("7 10 -7 @7f3b5cd5a(1) W", f"10 PAGE_FAULT_START Write {GPU} 139892937302016"),
    ("5 11 -7 @7f3b5cc00(200) 0->1 0:0 1", f"11 MIGRATE_START PAGEFAULT_GPU CPU->{GPU} {RANGE}"),
    ("6 20 -7 @7f3b5cc00(200) 0->1 1", f"20 MIGRATE_END PAGEFAULT_GPU CPU->{GPU} {RANGE}"),
    ("8 21 -7 @7f3b5cd5a(1) M", f"21 PAGE_FAULT_END Migration {GPU} 139892937302016"),
    ("7 22 -7 @7f3b5cd5a(1) R", f"22 PAGE_FAULT_START Read {GPU} 139892937302016"),
    ("8 23 -7 @7f3b5cd5a(1) U", f"23 PAGE_FAULT_END Map {GPU} 139892937302016"),
    ("9 30 -7 1 1", f"30 QUEUE_EVICTION USERPTR {GPU}"),
    ("a 40 -7 1 R", f"40 QUEUE_RESTORE {GPU}"),
    ("a 50 -7 1 R", f"50 QUEUE_RESTORE {GPU}"),
    ("a 60 -7 1 0", f"60 QUEUE_RESTORE {GPU}"),
    ("b 70 -7 @7f3b5cc00(200) 1 1", f"70 UNMAP_FROM_GPU MMU_NOTIFY_MIGRATE {GPU} {RANGE}"),
    ("5 71 -7 @7f3b5cc00(200) 1->0 0:0 2", f"71 MIGRATE_START PAGEFAULT_CPU {GPU}->CPU {RANGE}"),
    ("6 80 -7 @7f3b5cc00(200) 1->0 2", f"80 MIGRATE_END PAGEFAULT_CPU {GPU}->CPU {RANGE}"),
    ("9 100 -7 1 0", f"100 QUEUE_EVICTION SVM {GPU}"),
    ("9 110 -7 1 2", f"110 QUEUE_EVICTION TTM {GPU}"),
    ("a 120 -7 1 R", f"120 QUEUE_RESTORE {GPU}"),
    ("a 130 -7 1 0", f"130 QUEUE_RESTORE {GPU}"),
    ("a 140 -7 1 0", f"140 QUEUE_RESTORE {GPU}"),
]
DRIVER_LINES = "".join(f"{line}\n" for line, _ in EVENTS)
PROFILE = "".join(f"ROCr HMM event: {line}\n" for _, line in EVENTS)


def test_it_gives_the_totals_of_the_drivers_own_lines(tmp_path):
    report = k.report_on_text(tmp_path, PROFILE)
    (ours,), (theirs,) = report.processes, k.report_on_text(tmp_path, DRIVER_LINES).processes
    assert attrs.evolve(ours, pid=7) == theirs
    assert (ours.stalls, ours.stalled_ns, ours.retries, ours.faults) == (2, 70, 3, 2)
    assert ours.bytes_to_gpu == ours.bytes_to_host == 2 << 20
    assert report.hosts[0].resets is None
    assert any("names no process" in f"{note.title} {note.evidence}" for note in report.notes)


def test_a_range_whose_size_wrapped_to_nothing_is_four_gib():
    line = f"ROCr HMM event: 1 UNMAP_FROM_GPU MMU_NOTIFY {GPU} [0x7f0000000000, 0x7effffffffff]\n"
    assert [unmap.size_bytes for unmap in decode(line)[1:]] == [4 << 30]


@pytest.mark.parametrize("event", ["NEW_KIND x", f"QUEUE_EVICTION NEW {GPU}", "MIGRATE_END cut"])
def test_an_event_that_we_cannot_decode_is_kept_and_said(event):
    records, parser = parse(f"ROCr HMM event: 5 {event}\n".encode())
    assert records[-1] == r.Unknown(time_ns=5, text=f"ROCr HMM event: 5 {event}")
    assert "kept 1 event" in parser.problems[0]


def test_no_break_spaces_and_the_runtimes_own_errors_cost_no_event():
    text = PROFILE.replace(" ", "\u00a0") + "ROCr HMM event error: Read returned 0\n"
    records = decode(text)
    assert [each for each in records if each.kind != "unknown"] == decode(PROFILE)
    assert [each.kind for each in records].count("unknown") == 1


def test_beside_a_recording_of_one_process_it_is_that_processes(tmp_path):
    header = k.live_header(target="command", pid=4242, settings={"kfd": None})
    recording = write(tmp_path / "trace.msgpack", [], header, end_ns=200)
    report = k.report_on_files(recording, k.save(tmp_path, PROFILE))
    assert [(each.host, each.pid, each.stalls) for each in report.processes] == [("node1", 4242, 2)]
