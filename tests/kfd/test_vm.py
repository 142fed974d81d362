"""The installed command on real kernels, with the driver's own event code."""

import json
import shutil
import sys

import pytest

import tracer
from support import TESTS, cli, in_vm, injected, json_lines
from support.logs import CAPTURES
from tracer import records as r
from tracer.records.kfd import KINDS, SPANS

EVENTS = {kind.kind for kind in KINDS if kind not in SPANS}
RUNS = [(kernel, user) for kernel in ("6.12", "6.1") for user in ("root", "nobody")]


def read(path, *kinds):
    with tracer.read(path) as recording:
        found = list(recording.records(*kinds))
        assert recording.complete
        return recording.header, found


def check_every_event(folder, kernel, user):
    facts = json.loads((folder / "every.json").read_text())
    records = json_lines(cli("export", folder / "every_event.msgpack", "--format", "jsonl").stdout)
    left = [record for record in records if record["kind"] in EVENTS]
    assert len(facts["events"]) == 33
    for event in facts["events"]:
        given, (low, high) = event["arguments"], event["boottime_ns_between"]
        wanted = injected.expected(event["event"], given, event["read_from_gpu_id"])
        if event["event"] == "vmfault":
            wanted["name"] = given["comm"]
        if event["event"] == "pre_reset":
            wanted["cause"] = given["cause"] if kernel == "6.12" else None
        found = next(record for record in left if record.items() >= wanted.items())
        left.remove(found)
        assert low <= found["time_ns"] <= (high if "pid" in wanted else high + 60 * 10**9)
    assert [x["sequence"] for x in records if x["kind"].startswith("reset")] == [1, 1, 2, 2]
    assert [x["count"] for x in records if x["kind"] == "throttle"] == [1, 2]
    # A name forges no reset, a stranger's eviction is left out, and root sees the child too.
    extra = [("unmap", facts["child"])] * (user == "root") + [("vm_fault", "x\n3 9 RAS error")]
    assert sorted((x["kind"], x.get("pid") or x["name"]) for x in left) == extra
    assert not [record for record in records if record["kind"] in ("lost", "unknown")]
    assert [x["outcome"] for x in records if x["kind"] == "stall"] == ["exited"] * 2
    assert not [path for path in facts["descriptors"] if "kfd" in path.split("/")[-1]]
    assert "not its children" not in (folder / "every_event.err").read_text()
    assert read(folder / "every_event.msgpack")[0].settings["kfd"]["children"]


def check_overflow(folder, user):
    _, records = read(folder / "overflow.msgpack", r.FaultStart, r.Lost, r.Stall, r.ResetStart)
    faults = [record for record in records if isinstance(record, r.FaultStart)]
    (lost,) = [record for record in records if isinstance(record, r.Lost)]
    assert 20 < len(faults) < 50
    dropped = 1000 - len(faults) if user == "root" else None  # only the probes can count them
    assert (lost.where, lost.count, lost.gpu_id) == ("driver", dropped, 53912)
    assert lost.kinds == ("fault_start", "fault_end")
    assert [x.outcome for x in records if isinstance(x, r.Stall)] == ["complete"]
    assert sum(isinstance(record, r.ResetStart) for record in records) == 1
    assert "try --realtime" in (folder / "overflow.err").read_text()


def check_pump(folder, user):
    header, records = read(folder / "storm.msgpack", r.FaultStart, r.Lost, r.QueueEvict)
    assert header.settings["kfd"]["pump"]
    assert header.settings["kfd"]["priority"] == ("realtime" if user == "root" else "normal")
    pages = [x.address // 4096 for x in records if isinstance(x, r.FaultStart)]
    assert pages == sorted(set(pages))
    # The host may take the emulated CPU away at any time, and then the loss must show.
    assert len(pages) == 2000 or (len(pages) > 500 and any(x.kind == "lost" for x in records))
    assert [x.gpu_id for x in records if isinstance(x, r.QueueEvict)] == [10006]


def check_attaching(folder, user, target):
    for name, pids in ("pid", [target]), ("all", [target, 1]):
        header, evictions = read(folder / f"{name}.msgpack", r.QueueEvict)
        assert [each.pid for each in evictions] == (pids if user == "root" else [])
        assert len(read(folder / f"{name}.msgpack", r.Throttle)[1]) == 1
        assert [gpu.gpu_id for gpu in header.gpus] == [53912, 10006]
        assert ("CAP_SYS_ADMIN" in (folder / f"{name}.err").read_text()) == (user == "nobody")


@pytest.mark.parametrize(("kernel", "user"), RUNS)
def test_on_a_real_kernel(kernel, user, open_folder):
    shutil.copy(TESTS / "kfd/guest.py", open_folder)
    events = json.loads((CAPTURES / "linux-6.12.json").read_text())["events"]
    (open_folder / "script.json").write_text(json.dumps(events))
    in_vm(sys.executable, "guest.py", share=open_folder, kernel=kernel, user=user)
    done = json.loads((open_folder / "done.json").read_text())
    errors = {path.name: path.read_text() for path in open_folder.glob("*.err")}
    assert set(done["statuses"].values()) == {0}, errors
    check_every_event(open_folder, kernel, user)
    check_overflow(open_folder, user)
    check_pump(open_folder, user)
    check_attaching(open_folder, user, done["target"])
