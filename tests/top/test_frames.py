"""What `top` shows, from constructed batches and a clock of the test's own."""

import os
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.cells import cell_len

from support import cli, recordings
from support.recordings import GPU0, GPU1
from tracer import Batch, Gpu, records
from tracer.kfd.pairing import Pairers
from tracer.views.top.board import MAX_LIVE_PROCESSES, Board
from tracer.views.top.cells import Look
from tracer.views.top.frame import ORDERS, VIEWS, Choices, render
from tracer.views.top.history import KEPT, Figures, History

S = 10**9
WIDE = os.environ | {"COLUMNS": "120"}
HOSTILE = [
    "\x1b[2J\x1b]0;x\x07",
    "[bold]a\nb\r",
    "日本語のとても長い名前です",
    "a\u202eb\x9b",
    "\\xff",
]


class Scene:
    def __init__(self, **header):
        self.now, self.header = 0, recordings.header(**header)
        self.board, self.pairers = Board(is_local=True, clock=lambda: self.now), Pairers()
        self.add()

    def add(self, *found, header=None):
        for batch in self.pairers.feed(Batch(found, header=header or self.header)):
            self.board.add(batch)

    def frame(self, seconds, choices=None, **look):
        while self.now < (end := round(seconds * S)):
            self.now = min(self.now + S, end)
            self.board.read()
        lines = render(self.board, Look(**{"height": 24} | look), choices or Choices(), keys="q")
        return "\n".join(line.text for line in lines)

    def row(self, number, seconds, **look):
        return re.search(rf"^ *{number} .*", self.frame(seconds, **look), re.MULTILINE)[0]


def evict(seconds, pid=42, gpu_id=GPU0):
    return records.QueueEvict(time_ns=round(seconds * S), pid=pid, gpu_id=gpu_id, trigger="userptr")


def restore(seconds, pid=42, gpu_id=GPU0):
    return records.QueueRestore(time_ns=round(seconds * S), pid=pid, gpu_id=gpu_id)


def fault(seconds, pid=42):
    return records.FaultStart(time_ns=seconds * S, pid=pid, gpu_id=GPU0, address=0, access="read")


def process(pid=42, name="train", **fields):
    return records.Process(time_ns=0, pid=pid, name=name, **fields)


def counters(seconds, gpu_id=GPU0, **values):
    values = {"evicted_ms": 0, "faults": 0, "pages_in": 0, "pages_out": 0} | values
    return records.ProcessCounters(time_ns=seconds * S, pid=42, gpu_id=gpu_id, **values)


def test_a_stall_on_two_gpus_counts_once_while_it_lasts_and_then_fades():
    scene = Scene()
    scene.add(process())
    scene.frame(6)
    scene.add(evict(6.9), evict(6.9, gpu_id=GPU1))
    assert scene.row(42, 10) == (
        "     42 train               62%    ▁███        0      0 B stopped now for 3.1 s"
    )
    assert "stopped now for 3.1 s (userptr)" in scene.row(42, 10, width=200)
    scene.add(restore(10), restore(10, gpu_id=GPU1))
    assert scene.row(42, 13).split()[2:] == ["40%", "▁███", "0", "0", "B"]
    assert scene.row(42, 20).split()[2:] == ["0%", "0", "0", "B"]
    assert re.search(r" 16% .* 1 +3.1 s ", scene.row(42, 20, width=120, is_summary=True))


def test_rates_are_a_second_over_five_intervals():
    scene = Scene()
    scene.frame(9)
    move = {"time_ns": 9 * S, "pid": 42, "address": 0, "trigger": "prefetch"}
    scene.add(
        *[fault(9)] * 6000,
        records.MigrateStart(size_bytes=50 << 20, src_gpu_id=0, dst_gpu_id=GPU0, **move),
        records.MigrateStart(size_bytes=10 << 20, src_gpu_id=GPU0, dst_gpu_id=0, **move),
    )
    assert re.search(r" 1.2k +12 MiB +█ +10 MiB +2 MiB ", scene.row(42, 10, width=200))
    assert scene.row(GPU1, 10).split()[2:] == ["0%", "0", "0", "B"]


def test_a_process_that_exits_is_not_stopped_and_its_pid_is_free():
    scene = Scene()
    scene.add(process(start_ns=0), evict(1), records.ProcessExit(time_ns=2 * S, pid=42))
    assert scene.row(42, 3).endswith("exited")
    scene.add(records.Process(time_ns=4 * S, pid=42, name="next", start_ns=4 * S))
    assert "train" in scene.frame(5) and re.search(r"42 next +0%", scene.frame(5))
    assert "train" not in scene.frame(13) and "train" in scene.frame(13, is_summary=True)


def test_without_events_the_counters_rise_is_spread_over_the_time_that_it_took():
    scene = Scene(settings={"kfd": {"coverage": "device", "kinds": []}})
    scene.add(process(), *(counters(0, gpu, evicted_ms=9000, faults=7) for gpu in (GPU0, GPU1)))
    assert re.search(r" 0% +0 +0 B from counters$", scene.row(42, 9))
    scene.add(
        *(counters(10, gpu, evicted_ms=12000, faults=17, pages_in=640) for gpu in (GPU0, GPU1))
    )
    assert re.search(r" 60% +███ +4 +1 MiB from counters$", scene.row(42, 10))
    assert scene.row(GPU0, 10).split()[2:] == ["?", "2", "512", "KiB", "from", "counters"]


@pytest.mark.parametrize(
    ("driver", "cells"),
    [
        (None, "? ? ? not visible"),
        ({"coverage": "process", "kinds": ["queue_evict"]}, "? ? ? not visible"),
        ({"coverage": "all", "kinds": ["queue_evict"]}, "0% ? ?"),
    ],
)
def test_what_is_not_measured_is_not_zero(driver, cells):
    scene = Scene(settings={"kfd": driver}, pid=7)
    scene.add(process())
    assert scene.row(42, 1).split()[2:] == cells.split()


def test_loss_resets_simulation_and_the_hosts_activity_are_shown():
    scene = Scene(simulated=True)
    assert "No process has used a GPU" in scene.frame(1) and "missing" not in scene.frame(1)
    scene.add(
        records.Lost(time_ns=S, where="driver"),
        records.ResetStart(time_ns=S, gpu_id=GPU1, sequence=1),
        records.HostActivity(time_ns=2 * S, interval_ns=S // 2, vmstat={"compact_stall": 60}),
    )
    frame = scene.frame(2)
    assert "SIMULATED" in frame and "lower bounds" in frame and "compact_stall 120/s" in frame
    assert scene.row(GPU1, 2).endswith("1 reset") and "compact_stall" not in scene.frame(9)


def test_one_pid_on_two_hosts_is_two_rows_and_a_renumbered_process_is_one():
    scene = Scene()
    same = {"start_ns": 0, "namespace_pid": 42}
    scene.add(process(9000, **same), process(42, **same), evict(0))
    scene.add(process(), header=recordings.header(host="node2"))
    frame = scene.frame(1)
    assert re.findall(r"^(node\d) +(\d+) train", frame, re.M) == [("node1", "42"), ("node2", "42")]


def crowded(names=HOSTILE):
    gpus = [Gpu(gpu_id=60000 + n, architecture="gfx942", partition=n % 8) for n in range(64)]
    scene = Scene(gpus=tuple(gpus), host=names[0])
    scene.add(*(process(100 + n, names[n % len(names)], job=names[0]) for n in range(40)))
    scene.add(
        evict(0, 139, 60063), records.HostActivity(time_ns=S, interval_ns=0, vmstat={names[0]: 1})
    )
    return scene


def test_64_partitions_and_the_worst_process_fit_80_by_24():
    frame = crowded(["train"]).frame(2)
    assert all(str(60000 + n) in frame for n in range(64)) and "60063!100" in frame
    assert re.search(r"STATE\n +139 train +100%", frame) and re.search(r"1 to \d+ of 40", frame)


@settings(max_examples=60)
@given(
    st.integers(1, 250),
    st.integers(1, 90),
    st.builds(Choices, st.sampled_from(list(ORDERS)), st.sampled_from(VIEWS), st.integers(-5, 99)),
    st.booleans(),
    st.booleans(),
)
def test_hostile_names_stay_text_and_fit_any_screen(width, height, choices, is_unicode, is_summary):
    look = {"width": width, "height": height, "is_unicode": is_unicode, "is_summary": is_summary}
    lines = crowded().frame(1, choices, **look).split("\n")
    assert len(lines) == height
    assert all(line.isprintable() and cell_len(line) <= width for line in lines)
    assert is_unicode or "".join(lines).isascii()


def test_wide_names_keep_the_columns_straight():
    rows = re.findall(r"^( +1\d\d .*?%)", crowded().frame(1, Choices(view="processes")), re.M)
    assert len(rows) > len(HOSTILE) and len(set(map(cell_len, rows))) == 1


def test_a_history_stays_small_and_keeps_the_total():
    history = History(0)
    for second in range(1, 2000):
        history.add(second * S, Figures(faults=3 * second))
    assert len(history._recent) + len(history._whole) <= 2 * KEPT
    assert [step.faults for step in history.rates(0, 1999 * S, 4)] == pytest.approx([3] * 4)


def test_a_file_into_a_pipe_gives_the_whole_traces_table(tmp_path):
    notice = records.Notice(time_ns=0, topic="x", text="it could not see \x1b[2J")
    found = [process(), notice, evict(6), restore(8)]
    path = recordings.write(tmp_path / "t", found, end_ns=14 * S)
    output = cli(
        "top", "--from", path, env=os.environ | {"COLUMNS": "120", "LC_ALL": "C.UTF-8"}
    ).stdout
    assert re.search(r" 42 train +14% +█+ +1 +2 s ", output) and "over all 14 s" in output
    assert "it could not see \\x1b[2J" in output and "\x1b" not in output


def test_bad_input_is_one_line(tmp_path):
    assert "50ms to 1h" in cli("top", "--interval", "0", status=2).stderr
    done = cli("top", "--from", tmp_path / "none", status=1)
    assert done.stdout == "" and "none" in done.stderr


def test_a_stall_whose_end_was_lost_counts_and_its_time_is_a_lower_bound():
    scene = Scene()
    scene.add(
        process(), evict(1), records.Lost(time_ns=2 * S, where="driver"), evict(3), restore(4)
    )
    assert re.search(r" 2 +≥1 s ", scene.row(42, 5, width=120))


def test_an_incident_is_listed_with_its_date_and_pci_address():
    scene = Scene(gpus=(Gpu(gpu_id=GPU0, pci_address="0000:0a:00.0"),))
    line = "amdgpu 0000:0a:00.0: amdgpu: MES failed to respond to msg=REMOVE_QUEUE"
    scene.add(records.KernelLog(time_ns=S, text=line))
    scene.add(records.ResetEnd(time_ns=2 * S, gpu_id=GPU0, sequence=1))
    frame = " ".join(scene.frame(3).split())
    assert len(re.findall(r"2027-01-1\d \S+ \S+ \D*GPU 0000:0a:00.0", frame)) == 2
    assert "stopped answering" in frame and scene.row(GPU0, 3).endswith("1 reset")


def test_many_incidents_leave_room_for_the_tables_and_all_reach_a_pipe():
    scene = Scene()
    scene.add(process(), records.Lost(time_ns=0, where="driver"))
    for n in range(30):
        scene.add(records.ResetEnd(time_ns=n * 100 * S, gpu_id=GPU0, sequence=n))
    frame = scene.frame(1)
    assert "train" in frame and "earlier incidents" in frame and "lower bounds" in frame
    lines = render(scene.board, Look(width=120, is_summary=True), Choices())
    assert sum("was reset" in line.text for line in lines) == 30


def test_a_stall_shows_its_cause_culprit_and_site_and_a_worker_its_rank():
    scene = Scene()
    python = {"python_file": "/src/data.py", "python_function": "load", "python_line": 88}
    python |= {"user_stack": (1,), "user_files": ("/usr/bin/python3",)}
    python |= {"user_offsets": (1,), "user_build_ids": ("",)}
    cause = records.StallCause(time_ns=S, pid=42, cause="fork", culprit_pid=42, **python)
    scene.add(process(rank=5), cause, evict(1))
    assert re.search(r"42 train +5 .*for 2.0 s \(fork\)", scene.row(42, 3, width=200))
    sentence = "train (42) is stopped by fork by the process itself, at load (data.py:88)."
    assert sentence in scene.frame(3)
    scene.add(restore(4))
    assert "was last stopped by fork" in scene.frame(5)


def test_time_between_recordings_was_not_traced(tmp_path):
    for name, start in ("a", 0), ("b", 1000):
        header = recordings.header(trace_id=name, start_ns=start * S)
        found = [process(start_ns=0), evict(start + 1), restore(start + 6)]
        recordings.write(tmp_path / f"{name}.msgpack", found, header, (start + 10) * S)
    output = cli("top", "--from", tmp_path, env=WIDE).stdout
    assert "over all 20 s" in output and re.search(r" 42 train +50% .* 2 +10 s ", output)


def test_a_folder_shows_every_host_and_more_processes_than_a_live_view_keeps(tmp_path):
    for host in range(16):
        pids = range(100, 100 + MAX_LIVE_PROCESSES // 12)
        found = [each for pid in pids for each in (evict(pid, pid), restore(pid + 0.5, pid))]
        header = recordings.header(host=f"node{host:02}", trace_id=str(host))
        recordings.write(tmp_path / f"{host}.msgpack", found, header, 200 * S)
    summary = cli("top", "--from", tmp_path, env=WIDE).stdout.partition("over all")[2]
    assert len(re.findall(r"^node\d\d +1\d\d .* 500 ms", summary, re.M)) == 16 * len(pids)
