"""What `tail` says of incidents, causes, marks, days and kinds that are not ours."""

import io
import os

import attrs
import pytest
import trio

import tracer
from support import cli, recordings
from support.recordings import GPU0, GPU1
from tracer import records as r
from tracer import sinks

S, DAY = 10**9, 86_400 * 10**9
PCI = "0000:0a:00.0"
GPUS = (tracer.Gpu(gpu_id=GPU0, pci_address=PCI), tracer.Gpu(gpu_id=GPU1))
FAULT = [
    "[gfxhub] page fault (src_id:0 ring:24 vmid:8 pasid:32770)",
    " Process python pid 4242 thread python pid 4242",
    "  in page starting at address 0x00007f3a00100000 from client 10",
    "GCVM_L2_PROTECTION_FAULT_STATUS:0x00841051",
    "\t Faulty UTCL2 client ID: TCP (0x8)",
]


def fault_lines(time_ns):
    return [r.KernelLog(time_ns=time_ns, text=f"amdgpu {PCI}: amdgpu: {text}") for text in FAULT]


def unmap(time_ns, pid=7):
    what = {"gpu_id": GPU0, "address": 0, "size_bytes": 4096, "trigger": "unmap_from_cpu"}
    return r.Unmap(time_ns=time_ns, pid=pid, **what)


@pytest.fixture
def tail(tmp_path):
    def tail(records, *options):
        path = tmp_path / "t.msgpack"
        path.unlink(missing_ok=True)
        header = recordings.header(host=os.uname().nodename, gpus=GPUS)
        recordings.write(path, records, header)
        utc = os.environ | {"TZ": "UTC"}
        return cli("tail", "--from", path, *options, env=utc).stdout.splitlines()

    return tail


def test_an_incident_follows_its_lines_with_its_date_and_pci_address(tail):
    lines = tail([unmap(S), *fault_lines(2 * S), unmap(9 * S)])
    kinds = [line.split()[1] for line in lines]
    assert kinds == ["unmap", *["kernel_log"] * len(FAULT), "incident", "unmap"]
    assert lines[-2].split()[:4] == ["08:00:02.000000", "incident", PCI, "python[4242]"]
    assert "wrote to 0x7f3a00100000" in lines[-2]
    assert lines[-2].endswith("[vm-fault] on 2027-01-15")
    assert "\\t" not in "".join(lines) and "Faulty UTCL2" in lines[-3]


def test_one_process_keeps_its_own_incidents_and_all_loss(tail):
    dropped = r.Dropped(time_ns=3 * S, pid=1, count=5)
    reset = r.ResetStart(time_ns=40 * S, gpu_id=GPU0, sequence=1)
    records = [unmap(S), unmap(S, pid=8), *fault_lines(2 * S), dropped, reset]
    shown = "\n".join(tail(records, "--only-pid", "7"))
    assert "the driver dropped 5 events" in shown and "[gpu-reset]" in shown
    assert "[8]" not in shown and "[vm-fault]" not in shown
    assert "[vm-fault]" in "".join(tail(records, "--only-pid", "4242"))
    assert "dropped 5" in "".join(tail(records, "--kind", "stall"))


def test_causes_marks_and_allocations_are_sentences(tail):
    who = {"time_ns": S, "pid": 7, "tid": 7}
    python = {"python_file": "/src/train.py", "python_function": "load", "python_line": 88}
    python |= {"user_stack": (1,), "user_files": ("/usr/bin/python3",)}
    python |= {"user_offsets": (1,), "user_build_ids": ("",)}
    lines = tail(
        [
            r.Process(time_ns=0, pid=7, name="python", rank=5),
            r.StallCause(
                time_ns=S, pid=7, cause="compaction", culprit_pid=41, culprit_name="kcompactd0"
            ),
            r.StallCause(time_ns=S, pid=7, cause="fork", culprit_pid=7, **python),
            r.Mark(name="step", values={"number": 7}, duration_ns=S, outcome="complete", **who),
            r.Allocation(address=0x5000, size_bytes=2 << 20, memory="managed", **who),
            r.Free(address=0x5000, **who),
        ]
    )
    assert [" ".join(line.partition("python[7] rank 5")[2].split()) for line in lines] == [
        "stopped by memory compaction by kcompactd0 (41)",
        "stopped by fork by the process itself, at load (train.py:88)",
        "1 s step 7",
        "2 MiB of managed memory at 0x5000",
        "the memory at 0x5000",
    ]


def test_a_reused_pid_gets_the_name_of_its_holder_at_the_time(tail):
    first = r.Process(time_ns=0, pid=7, name="first", start_ns=0)
    second = r.Process(time_ns=5 * S, pid=7, name="second", start_ns=5 * S)
    lines = tail([first, unmap(S), second, unmap(6 * S)])
    assert [line.split()[3] for line in lines] == ["first[7]", "second[7]"]


def test_every_line_has_a_known_date_when_a_trace_spans_days(tail):
    shown = "\n".join(tail([unmap(S), unmap(DAY), unmap(3 * DAY)]))
    assert "2027-01-15" in shown
    assert "2027-01-16 08:00:00.000000 unmap" in shown
    assert "2027-01-18 08:00:00.000000 unmap" in shown


@attrs.frozen(kw_only=True)
class QueueDepth(r.Record):
    pid: int
    depth: int
    address: str = "a street"
    outcome: tuple[int, ...] = (1,)


def test_a_users_own_kind_is_printed_with_its_fields(tail):
    (line,) = tail([QueueDepth(time_ns=S, pid=7, depth=3)])
    assert line.split()[1:4] == ["queue_depth", "-", "[7]"]
    assert line.endswith("depth=3 address=a street outcome=(1,)")


async def test_live_a_reset_is_told_without_more_records_and_again_when_it_recovers():
    printed = io.StringIO()

    async def until(text):
        while text not in printed.getvalue():
            await trio.sleep(0.05)

    async def source(feed):
        feed.send_nowait([r.ResetStart(time_ns=S, gpu_id=GPU0, sequence=1)])
        await until("no recovery was seen")
        feed.send_nowait([r.ResetEnd(time_ns=25 * S, gpu_id=GPU0, sequence=1)])
        await until("and recovered")

    with trio.fail_after(60):
        async with tracer.open_trace(sources=[source], sinks=[sinks.Terminal(printed)]) as trace:
            await trace.wait()
    assert printed.getvalue().count("[gpu-reset]") == 2
