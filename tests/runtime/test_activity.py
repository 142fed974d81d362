"""Calls, copies and kernels on the real runtimes, against the rig's log of what its GPU did."""

import json
import subprocess
from collections import Counter
from itertools import pairwise

import pytest

from support.runtime import GPU, HIP_VERSIONS, VERSIONS, Rig, hsa_job, program, python_job
from tracer.records import ApiCall, CodeObjectLoad, CodeObjectUnload, Copy, Kernel, Lost, Notice

every_version = pytest.mark.parametrize("version", VERSIONS)
every_hip = pytest.mark.parametrize("version", HIP_VERSIONS)


def directions(copies):
    ordered = sorted(copies, key=lambda copy: copy.time_ns)
    return [(copy.size_bytes, copy.src_gpu_id, copy.dst_gpu_id) for copy in ordered]


def check_copy_times(rig):
    """The engine stamps a copy just before and just after the span that it logs."""
    copies = [copy for copy in rig.read(Copy) if copy.duration_ns is not None]
    copies.sort(key=lambda copy: copy.time_ns)
    for copy, line in zip(copies, rig.log("sdma_copy"), strict=True):
        assert copy.size_bytes == line["bytes"]
        assert copy.time_ns - 1000 <= line["begin_ns"]
        assert line["end_ns"] <= copy.time_ns + copy.duration_ns + 1000
    for earlier, later in pairwise(copies):
        assert earlier.time_ns + earlier.duration_ns <= later.time_ns + 1000


@every_version
def test_a_c_job_and_a_python_job_together(tmp_path, version):
    rig = Rig(tmp_path, version)
    script = 'hsa_sample 3 & "$@"; wait $!'
    done = rig.record(["sh", "-c", script, "sh", *python_job("hsa_job")])
    assert done.stdout == "hsa_sample: 3 loads, 9 copies, 30 dispatches\n"
    kernels = rig.check_kernels()
    (c_pid, _), (python_pid, _) = Counter(kernel.pid for kernel in kernels).most_common()
    assert Counter(kernel.name for kernel in kernels) == {"rig_scale": 18, "rig_shift": 12 + 5}
    assert {(k.workgroup, k.correlation_id, k.tid - k.pid) for k in kernels} == {
        ((64, 1, 1), None, 0)
    }
    copies = rig.read(Copy)
    one_round = [(65536, 0, GPU), (65536, GPU, GPU), (65536, GPU, 0)]
    assert directions(c for c in copies if c.pid == c_pid) == 3 * one_round
    assert directions(c for c in copies if c.pid == python_pid) == [(4096, 0, GPU)]
    assert len(copies) == len(rig.log("sdma_copy"))
    loads = [load for load in rig.read(CodeObjectLoad) if load.pid == c_pid]
    assert [(load.gpu_id, load.uri) for load in loads] == 3 * [
        (GPU, f"file://{rig.env['ROCM_RIG_CODE_OBJECT']}")
    ]
    unloads = [unload for unload in rig.read(CodeObjectUnload) if unload.pid == c_pid]
    assert [u.code_object_id for u in unloads] == [load.code_object_id for load in loads]
    assert rig.notices() == []


@every_version
def test_many_threads_on_a_full_queue(tmp_path, version):
    rig = Rig(tmp_path, version, ROCM_RIG_KERNEL_US=5)
    assert rig.record(hsa_job("threads:300", "queues:100")).stdout == "done\n"
    kernels = rig.check_kernels()
    assert len(kernels) == 8 * 400
    assert all(kernel.grid == (kernel.tid, 4, 3) for kernel in kernels)
    assert all(kernel.workgroup == (32, 2, 1) for kernel in kernels)
    assert sorted(Counter(k.queue_id for k in kernels).values()) == [100] * 8 + [2400]


@every_version
def test_the_jobs_own_timings_stay_right(tmp_path, version):
    rig = Rig(tmp_path, version, ROCM_RIG_KERNEL_US=300)
    *lines, _ = rig.record(hsa_job("own-times:5", "kernels:2", "copies:20")).stdout.splitlines()
    assert len(lines) == 5
    copies = sorted(rig.read(Copy), key=lambda copy: copy.time_ns)
    for line, kernel, copy in zip(lines, rig.log("kernel"), copies, strict=False):
        ours = kernel["begin_ns"], kernel["end_ns"], copy.time_ns, copy.time_ns + copy.duration_ns
        assert list(map(int, line.split())) == pytest.approx(ours, abs=1000, rel=0)
    # The job then turned timing off, which must not turn off ours.
    assert len(rig.check_kernels()) == 7
    check_copy_times(rig)


@every_version
def test_100000_dispatches_with_none_lost(tmp_path, version):
    rig = Rig(tmp_path, version, ROCM_RIG_KERNEL_US=0)
    rig.record(hsa_job("kernels:100000"))
    kernels = rig.check_kernels()
    assert sorted(kernel.dispatch_id for kernel in kernels) == list(range(1, 100001))


@every_hip
def test_100000_hip_launches_each_have_their_call(tmp_path, version):
    # The GPU is slower than the threads, so the runtime sets packets aside for another thread.
    rig = Rig(tmp_path, version, ROCM_RIG_KERNEL_US=1)
    rig.record([program("hip_job", version=version), 2, 50000])
    kernels = rig.check_kernels()
    assert len(kernels) == 100000
    assert {call.name for call in rig.calls_behind(kernels)} == {"hipModuleLaunchKernel"}
    assert len({kernel.correlation_id for kernel in kernels}) == 100000
    assert list(Counter(kernel.tid for kernel in kernels).values()) == [50000, 50000]


def test_hip_from_c(tmp_path):
    rig = Rig(tmp_path)
    script = 'hip_sample 2 & "$@"; wait $!'
    rig.record(["sh", "-c", script, "sh", program("hip_job"), 16, 50])
    kernels, copies = rig.check_kernels(), rig.read(Copy)
    calls = rig.calls_behind(kernels)
    assert Counter((c.name, k.name) for c, k in zip(calls, kernels, strict=True)) == {
        ("hipLaunchKernel", "scale(float*)"): 12,
        ("hipLaunchKernel", "void rig::shift<int>(int*)"): 8,
        ("hipMemset", "__amd_rocclr_fillBufferAligned"): 2,
        ("hipMemcpy", "__amd_rocclr_copyBuffer"): 2,
        ("hipModuleLaunchKernel", "rig_scale"): 800,
    }
    assert directions(copies) == 2 * [(4 << 20, 0, GPU), (4 << 20, GPU, 0)]
    assert [call.name for call in rig.calls_behind(copies)] == 4 * ["hipMemcpy"]
    check_copy_times(rig)
    made = Counter(call.name for call in rig.read(ApiCall) if call.pid == copies[0].pid)
    expected = {"hipMalloc": 2, "hipMemcpy": 6, "hipLaunchKernel": 20, "hipDeviceSynchronize": 2}
    assert made.items() >= expected.items()
    assert rig.notices() == []


@pytest.mark.parametrize("version", HIP_VERSIONS)
def test_the_jobs_stderr_is_as_without_us(tmp_path, version):
    """Debian's builds count the signals that are left at the end, which must not include ours."""
    rig = Rig(tmp_path, version)
    plain = subprocess.run(["hsa_sample"], env=rig.env, capture_output=True, text=True, check=True)
    assert rig.record(["hsa_sample"]).stderr == plain.stderr


@pytest.mark.parametrize("version", HIP_VERSIONS[1:])
def test_newer_hip(tmp_path, version):
    rig = Rig(tmp_path, version)
    done = rig.record(["hip_sample", 2])
    assert "time stamps may be invalid" not in done.stderr
    kernels, copies = rig.check_kernels(), rig.read(Copy)
    launched = Counter(call.name for call in rig.calls_behind(kernels))
    assert launched["hipLaunchKernel"] == 20
    assert {call.name for call in rig.calls_behind(copies)} == {"hipMemcpy"}
    check_copy_times(rig)
    assert rig.notices() == []
    if not any("to be measured" in notice.text for notice in rig.read(Notice)):
        calls = sorted(rig.read(ApiCall), key=lambda call: call.time_ns)
        assert [call.name for call in calls].count("hipMalloc") == 2


@pytest.mark.parametrize("first", [[], ["libhsa-runtime64.so.1"]], ids=["hip", "hsa-then-hip"])
def test_hip_from_python(tmp_path, first):
    rig = Rig(tmp_path, ROCM_RIG_KERNEL_US=2000)
    measured = json.loads(rig.record(python_job("hip_job", *first, "libamdhip64.so.6")).stdout)
    kernels, copies = rig.check_kernels(), rig.read(Copy)
    ours = [kernel for kernel in kernels if kernel.name == "rig_scale"]
    names = [call.name for call in rig.calls_behind(ours)]
    assert names == ["hipExtModuleLaunchKernel", *3 * ["hipGraphLaunch"]]
    assert [call.name for call in rig.calls_behind(copies)] == ["hipMemcpyAsync", "hipMemcpy"]
    check_copy_times(rig)
    assert measured["kernel_ns"] == pytest.approx(2_000_000, abs=1000)
    assert measured["copy_ns"] >= copies[0].duration_ns - 1000


def test_unusual_copies(tmp_path):
    rig = Rig(tmp_path)
    rig.record(hsa_job("odd-copies", "shared-copies:3"))
    synchronous, *shared = sorted(rig.read(Copy), key=lambda copy: copy.time_ns)
    assert directions([synchronous, *shared]) == [(4096, 0, GPU), *3 * [(65536, 0, GPU)]]
    assert synchronous.duration_ns > 0
    assert [(copy.outcome, copy.duration_ns) for copy in shared] == 3 * [("complete", None)]
    assert rig.read(Lost) == []


# On the rig the later ones cannot, traced or not.
@pytest.mark.parametrize("version", VERSIONS[:4])
def test_the_runtime_can_stop_and_start_again(tmp_path, version):
    rig = Rig(tmp_path, version)
    rig.record(hsa_job("kernels:3", "stop", "start", "kernels:5", "copies:2", "stop"))
    assert len(rig.check_kernels()) == 8
    assert [len(rig.read(kind)) for kind in (Copy, CodeObjectLoad, CodeObjectUnload)] == [2, 2, 2]


def test_a_process_that_execs_is_traced_before_and_after(tmp_path):
    rig = Rig(tmp_path)
    rig.record(hsa_job("kernels:3", "exec"))
    kernels = rig.read(Kernel)
    assert [kernel.outcome for kernel in kernels] == 7 * ["complete"]
    assert len({kernel.pid for kernel in kernels}) == 1
