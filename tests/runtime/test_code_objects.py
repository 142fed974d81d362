"""The registry of code objects, live and from a recording, and listing them without injection."""

import os
import sys
import threading
from pathlib import Path

import pytest

import tracer
from support import KFD_TRACER, json_lines
from support.runtime import VERSIONS, Rig, hsa_job, resume, wait_for_pause
from tracer import sources
from tracer.records import CodeObjectLoad, CodeObjectUnload, KernelSymbol, ProcessExit
from tracer.runtime import CodeObjects, list_code_objects, registry


def load(number, time_ns, *, pid=1, address=0x1000):
    where = {"gpu_id": 5, "address": address, "size_bytes": 0x1000, "uri": f"file:///{number}"}
    return CodeObjectLoad(time_ns=time_ns, pid=pid, code_object_id=number, **where)


def unload(number, time_ns, pid=1):
    return CodeObjectUnload(time_ns=time_ns, pid=pid, code_object_id=number)


def symbol(number, name):
    where = {"descriptor_address": 0x1040, "address": 0x1800, "size_bytes": 0x20}
    return KernelSymbol(time_ns=0, pid=1, code_object_id=number, name=name, **where)


def test_an_address_is_resolved_at_a_time_although_it_is_reused():
    objects = CodeObjects()
    objects.add([load(1, 10), symbol(1, "old"), unload(1, 20), load(2, 30), symbol(2, "new")])
    objects.add([load(3, 0, pid=2)])

    def at(address, time_ns=None):
        found = objects.resolve(1, address, time_ns=time_ns)
        return found and (found.code_object.code_object_id, found.kernel and found.kernel.name)

    old, new = (1, "old"), (2, "new")
    assert [at(0x1800, t) for t in (9, 10, 19, 20, 30, None)] == [None, old, old, None, new, new]
    addresses = 0xFFF, 0x1000, 0x1040, 0x181F, 0x1820, 0x2000
    assert list(map(at, addresses)) == [None, (2, None), new, new, (2, None), None]
    assert objects.resolve(1, 0x1804).offset_bytes == 0x804
    objects.add([ProcessExit(time_ns=40, pid=1)])
    assert [at(0x1800, t) for t in (39, 40, None)] == [new, None, None]
    assert objects.loaded() == objects.loaded(2) == [load(3, 0, pid=2)]


def test_listeners_replay_and_leave_at_any_time(caplog):
    objects, early, late, once, fresh = CodeObjects(), [], [], [], []
    objects.listen(on_load=lambda record: 1 / 0)
    first = objects.listen(on_load=early.append, on_unload=early.append)
    objects.add([load(1, 1), load(2, 2), unload(1, 3), load(2, 2)])
    objects.listen(on_load=fresh.append, replay=False)
    leaver = objects.listen(on_unload=lambda r: (once.append(r), leaver.close(), first.close()))
    with objects.listen(on_load=late.append, on_unload=late.append):
        objects.add([load(3, 4), unload(2, 5), unload(3, 6)])
    objects.add([load(4, 7)])
    assert early == [load(1, 1), load(2, 2), unload(1, 3), load(3, 4), unload(2, 5)]
    assert late == [load(2, 2), load(3, 4), unload(2, 5), unload(3, 6)]
    assert (once, fresh) == ([unload(2, 5)], [load(3, 4), load(4, 7)])
    assert caplog.text.count("listener failed") == 1


def test_a_listener_on_another_thread_gets_each_load_once():
    objects, loads = CodeObjects(), [load(n, n) for n in range(3000)]
    heard = [[] for _ in range(30)]
    adder = threading.Thread(target=objects.add, args=[loads])
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        adder.start()
        for each in heard:
            objects.listen(on_load=each.append)
        adder.join()
    finally:
        sys.setswitchinterval(interval)
    assert all(each == loads for each in heard)


def test_the_oldest_history_makes_way(monkeypatch):
    monkeypatch.setattr(registry, "MAX_BYTES", 5000)
    objects = CodeObjects()
    objects.add([load(0, 0, address=0x9000)])
    for n in range(1, 100):
        objects.add([load(n, 10 * n), unload(n, 10 * n + 5)])
    assert objects.resolve(1, 0x1000, time_ns=10) is None
    assert objects.resolve(1, 0x1000, time_ns=990).code_object.code_object_id == 99
    assert objects.resolve(1, 0x9000).code_object.code_object_id == 0
    objects.add(load(n, n) for n in range(100, 200))
    assert 5 < len(objects.loaded()) < 15


@pytest.mark.parametrize("version", VERSIONS)
def test_every_dispatched_address_resolves_from_the_recording(tmp_path, version):
    rig = Rig(tmp_path, version)
    rig.record(["hsa_sample", 5])
    objects = CodeObjects()
    with tracer.read(rig.recording) as recording:
        for batch in recording.batches():
            objects.add(batch)
    truth = rig.log("kernel")
    for index, line in enumerate(truth):
        found = objects.resolve(line["pid"], line["kernel_object"], time_ns=line["begin_ns"])
        assert found.code_object.code_object_id == 1 + index // 10
        assert f"{found.kernel.name}.kd" == line["symbol"]
        last = found.kernel.address + found.kernel.size_bytes - 1
        assert objects.resolve(line["pid"], last, time_ns=line["end_ns"]).kernel == found.kernel
    assert len({line["kernel_object"] for line in truth}) < 10  # addresses were reused
    assert (len(truth), objects.loaded()) == (50, [])


async def test_the_sources_registry_is_live(tmp_path):
    source, heard = sources.Runtime(), []
    source.code_objects.listen(on_load=heard.append, on_unload=heard.append)
    command = hsa_job("unload", "load", "kernels:1")
    async with tracer.open_trace(sources=[source], command=command, env=Rig(tmp_path).env) as trace:
        await trace.wait()
    kinds = [CodeObjectLoad, CodeObjectUnload]
    assert [(type(r), r.code_object_id) for r in heard] == [(k, n) for n in (1, 2) for k in kinds]


def may_debug(pid):
    try:
        open(f"/proc/{pid}/mem", "rb").close()
    except PermissionError:
        pytest.skip("this user may not debug its own processes")


@pytest.mark.parametrize("version", VERSIONS)
def test_a_running_process_is_listed_with_no_injection(tmp_path, version):
    rig = Rig(tmp_path, version)
    with rig.running(hsa_job("kernels:1", "pause", "unload", "pause"), traced=False) as job:
        may_debug(pid := wait_for_pause(job))
        (found,) = list_code_objects(pid)
        assert found.uri == f"file://{rig.env['ROCM_RIG_CODE_OBJECT']}"
        assert 0 < rig.log("kernel")[0]["kernel_object"] - found.address < found.size_bytes
        resume(job)
        wait_for_pause(job)
        assert list_code_objects(pid) == []
        assert "_shim" not in Path(f"/proc/{pid}/maps").read_text()


def test_pid_follows_loads_and_unloads(tmp_path):
    rig = Rig(tmp_path)
    with rig.running(hsa_job("pause", "load", "pause", "unload", "pause"), traced=False) as job:
        yama = Path("/proc/sys/kernel/yama/ptrace_scope")
        if os.geteuid() and yama.exists() and int(yama.read_text()):
            pytest.skip("this user may debug only its descendants")
        options = ["--runtime", "--json", "--kind", "code_object_load,code_object_unload"]
        command = [KFD_TRACER, "tail", "--pid", wait_for_pause(job), *options]
        with rig.running(command, traced=False) as tail:
            seen = []
            for _ in range(3):
                seen += json_lines(tail.stdout.readline())
                resume(job)
            assert "only this process's code objects" in tail.communicate()[1]
    assert [(line["kind"], line["code_object_id"]) for line in seen] == [
        ("code_object_load", 1),
        ("code_object_load", 2),
        ("code_object_unload", 2),
    ]


def test_other_processes_have_no_code_objects():
    assert list_code_objects(os.getpid()) == []
    with pytest.raises(tracer.UnavailableError, match="there is no process"):
        list_code_objects(2**22 + 1)
