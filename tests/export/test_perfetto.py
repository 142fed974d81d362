"""What Perfetto's own trace processor and UI make of an export."""

import importlib.util
import random
import subprocess
import sys

import attrs

from support import RIGS, cli, need, need_program
from support import exports as made
from support.exports import GPU, MS, START, UNIX, S, trace_processor
from support.recordings import write_batches
from tracer import Batch, records
from tracer.export.perfetto import packets, timeline, tracks
from tracer.records.schema import BY_NAME, KINDS
from tracer.text import printable

PATHS = """
with recursive path(id, text) as (
  select id, name from track where parent_id is null
  union all select t.id, text || ' > ' || t.name from track t join path on t.parent_id = path.id)
"""
SLICES = PATHS + "select text, name, ts, dur from slice join path on path.id = track_id "
COUNTERS = (
    PATHS + "select text, ts, value from counter join path on path.id = track_id order by 1, 2"
)


def export(folder, *traces, options=()):
    files = [write_batches(folder / f"{n}.msgpack", each) for n, each in enumerate(traces)]
    cli("export", *files, "-o", folder / "out.pftrace", *options)
    return trace_processor(folder / "out.pftrace")


def draw(folder, batches, **options):
    with open(folder / "out.pftrace", "wb") as file:
        timeline.write(batches, file.write, wall_clock=False, **options)
    return trace_processor(folder / "out.pftrace")


def test_each_span_is_a_slice_on_its_track(tmp_path):
    found = [
        *made.stall(10, 30),
        *made.fault(40, 90, address=made.HIGH_ADDRESS),
        *made.migration(50, 80),
        *made.migration(100, 110, to=0, error=-12),
        made.call(200, 5, correlation_id=9),
        made.kernel(210, 50, correlation_id=9, queue_id=3),
        made.copy(300, 7),
        records.Lost(time_ns=START + 400, where="driver", gpu_id=GPU),
        records.Lost(time_ns=START + 410, where="sink", count=1200),
        records.ResetStart(time_ns=START + 500, gpu_id=GPU, sequence=1, cause="job hang"),
        *made.stall(600, None, trigger="ttm"),
    ]
    header = made.origin()
    batches = made.trace(found, header, START + 1000)
    named = records.Process(time_ns=START + 700, pid=1, name="train")
    batches.insert(2, Batch([named], header=header))
    on_gpu = f"node1 > train 1 > GPU {GPU} > "
    with export(tmp_path, batches) as query:
        rows = query(SLICES + "where category != 'incident' order by ts, dur")
        assert [(text, name, ts - START, dur) for text, name, ts, dur in rows] == [
            (on_gpu + "Evictions", "evict: userptr", 10, 0),
            (on_gpu + "Stalls", "stall: userptr", 10, 20),
            (on_gpu + "Evictions", "restore", 30, 0),
            (on_gpu + "Page faults", "fault: write", 40, 50),
            (on_gpu + "Migrations", "migrate to GPU: pagefault_gpu", 50, 30),
            (on_gpu + "Migrations", "migrate to host: pagefault_cpu", 100, 10),
            ("node1 > train 1 > Thread 1", "hipLaunchKernel", 200, 5),
            (on_gpu + "Queue 3", "add", 210, 50),
            (on_gpu + "Copies", "copy to GPU", 300, 7),
            (f"node1 > Lost on GPU {GPU}", "possible loss", 400, 0),
            ("node1 > Lost records", "lost 1,200 records", 410, 0),
            (f"node1 > GPU {GPU} > Resets", "reset: job hang", 500, 0),
            (on_gpu + "Stalls", "stall: ttm (open)", 600, -1),
            (on_gpu + "Evictions", "evict: ttm", 600, 0),
            ("node1 > End of trace", "end of trace", 1000, 0),
        ]

        def arguments(time_ns):
            joined = "select key, display_value from slice join args using (arg_set_id)"
            return dict(query(f"{joined} where ts = {START + time_ns}"))

        assert arguments(40)["debug.address"] == hex(made.HIGH_ADDRESS)
        assert arguments(100)["debug.error"] == "-12"
        assert arguments(100)["debug.size_bytes"] == str(2**21)
        assert arguments(210)["debug.grid"] == "[4096, 1, 1]"
        assert "debug.count" not in arguments(400)


def test_flows_stay_within_a_process_and_hosts_share_the_wall_clock(tmp_path):
    def job(host, pids, **clocks):
        found = []
        for pid in pids:  # a kernel is recorded before the call that waited for it
            found += [
                made.kernel(20 + pid, 5, f"kernel {host} {pid}", pid, correlation_id=1),
                made.call(10 + pid, 50, f"call {host} {pid}", pid, correlation_id=1),
                made.call(70, 5, "without work", pid, correlation_id=2),
            ]
        return made.trace(found, made.origin(host, **clocks))

    with export(tmp_path, job("a", [1, 2]), job("b", [1], start_ns=START - S)) as query:
        flows = query(
            f"select o.name as call, i.name, i.ts - {UNIX} from flow "
            "join slice o on o.id = slice_out join slice i on i.id = slice_in order by 1"
        )
        assert flows == [
            ("call a 1", "kernel a 1", 21),
            ("call a 2", "kernel a 2", 22),
            ("call b 1", "kernel b 1", S + 21),
        ]
        assert query("select name from track where parent_id is null order by 1") == [
            ("a",),
            ("b",),
        ]


def test_overlapping_spans_keep_their_times_in_any_order(tmp_path, monkeypatch):
    # Every table overflows, again and again.
    monkeypatch.setattr(tracks, "MAX_LANES", 6)
    monkeypatch.setattr(tracks, "MAX_TRACKS", 40)
    monkeypatch.setattr(packets, "MAX_INTERNED", 300)
    rng = random.Random(1)
    kernels = [
        made.kernel(rng.randrange(3000), rng.choice([0, 1, 2, 10, 200]), f"k{n}", pid=n % 3)
        for n in range(3000)
    ]
    first, whole, last = made.trace(kernels)
    with draw(tmp_path, [first, *whole.pieces(100), last]) as query:
        rows = query(SLICES + "where category = 'kernel'")
        assert sorted(rows) == sorted(
            (f"node1 > Process {k.pid} > GPU {GPU} > Queue 1", k.name, k.time_ns, k.duration_ns)
            for k in kernels
        )


def test_lanes_are_reused_when_long_spans_arrive_after_short_ones():
    tree = tracks.Tree(packets.Packets(len))
    row, lanes = tree.row(1, "Stalls"), set()
    for at in range(0, 100_000, 100):
        for start, end in (10, 30), (20, 40), (50, 60), (70, 80), (75, 85), (0, 90):
            lanes.add(row.lane(at + start, at + end))
    assert len(lanes) == 3


def test_counters(tmp_path):
    def reading(at, value, delta, running_ns):
        times = {"time_ns": START + at, "enabled_ns": at, "running_ns": running_ns}
        return records.Counter(name="cycles", value=value, delta=delta, **times)

    def activity(at, **vmstat):
        return records.HostActivity(time_ns=START + at, interval_ns=S, vmstat=vmstat)

    found = [
        *(reading(0, 0, None, 0), reading(S, 100, 100, S), reading(3 * S, 400, 300, 2 * S)),
        reading(4 * S, None, None, 2 * S),
        *(activity(S, pgmigrate_success=5), activity(2 * S, pgmigrate_success=2)),
        records.ProcessCounters(time_ns=START + S, pid=1, gpu_id=GPU, vram_bytes=2**35),
    ]
    with export(tmp_path, made.trace(found)) as query:
        assert [(text, (ts - START) // S, value) for text, ts, value in query(COUNTERS)] == [
            ("node1 > Counters > cycles", 0, 0),
            ("node1 > Counters > cycles", 1, 100),
            ("node1 > Counters > cycles", 3, 600),
            ("node1 > Counters > cycles per second", 0, 100),
            ("node1 > Counters > cycles per second", 1, 300),  # it ran for half of that interval
            ("node1 > Host memory > pgmigrate_success", 1, 5),
            ("node1 > Host memory > pgmigrate_success", 2, 7),
            (f"node1 > Process 1 > GPU {GPU} > vram_bytes", 1, 2**35),
        ]


def test_every_kind_can_be_drawn_and_names_stay_text(tmp_path):
    batches = made.trace(made.every_kind(bare=True))
    for text in made.HOSTILE:
        batches += made.trace(made.every_kind(text), made.origin(text, command=(text,)))
    with draw(tmp_path, batches, kinds=BY_NAME) as query:
        drawn = {name for (name,) in query("select distinct category from slice")}
        counters = {"counter", "process_counters", "dispatch_counters", "host_activity"}
        assert drawn == {kind.kind for kind in KINDS} - counters | {"trace"}
        texts = {
            text
            for (text,) in query(
                "select name from slice union select name from track "
                "union select string_value from args where string_value is not null"
            )
        }
        assert all(text.isprintable() for text in texts)
        assert set(map(printable, made.HOSTILE)) <= texts


def test_a_cut_off_trace_and_a_lost_end_say_so(tmp_path):
    lost = records.Lost(time_ns=START + 5, where="driver", gpu_id=GPU)
    notice = records.Notice(time_ns=START, topic="kfd", text="only this process is seen")
    batches = made.trace([notice, *made.stall(1, None), lost], made.origin(simulated=True))
    with export(tmp_path, batches[:-1], options=["--kind", "stall"]) as query:
        assert [(text.split(" > ")[0], *rest) for text, *rest in query(SLICES + "order by ts")] == [
            ("node1 (simulated)", "stall: userptr (orphaned)", START + 1, 0),
            ("node1 (simulated)", "trace cut short", START + 5, 0),
        ]
        notices = query("select string_value from args where key = 'debug.notices'")
        assert notices == [('["only this process is seen"]',)]


def test_times_at_the_ends_of_the_range(tmp_path):
    early = attrs.evolve(made.kernel(0, MS), time_ns=-5)
    backwards = made.kernel(0, -3, "backwards")
    with draw(tmp_path, made.trace([early, backwards])) as query:
        rows = query("select name, ts, dur from slice where category = 'kernel' order by ts")
        assert rows == [("add", 0, MS), ("backwards", START, 0)]


def test_the_real_ui_shows_the_tracks(tmp_path):
    need_program("chromium")
    need(importlib.util.find_spec("viztracer"), "viztracer is not installed")
    job = write_batches(tmp_path / "job.msgpack", made.training_job())
    cli("export", job, "-o", tmp_path / "out.pftrace")
    shown = subprocess.run(
        [sys.executable, RIGS / "perfetto" / "ui.py", "out.pftrace", "out.png"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert shown.returncode == 0, shown.stderr
    assert shown.stdout.splitlines()[:9] == [
        *("node1 (simulated)", f"Lost on GPU {GPU}", "train.py 4242"),
        *("Marks of thread 4242", "Stopped", f"GPU {GPU}", "Stalls", "Queue 1", "Copies"),
    ]
