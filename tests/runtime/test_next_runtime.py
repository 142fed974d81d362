"""ROCm 10's new functions and rocprofiler-sdk, played by a stand-in over a real runtime."""

import pytest

from support.runtime import GPU, Rig, hsa_job, program
from tracer.records import Copy, Kernel, Lost

HIGH_PRIORITY = 2


def on_next_runtime(job, *, sdk=False):
    # The shim tells the runtime's functions from another tool's by their library's name.
    if sdk:
        library = program("next_runtime", "-shared", "-fPIC", "-DSDK", called="libsdk.so")
    else:
        library = program("next_runtime", "-shared", "-fPIC", called="libhsa-runtime-next.so")
    script = 'HSA_TOOLS_LIB="$0 $HSA_TOOLS_LIB" LD_PRELOAD="$LD_PRELOAD $0" exec "$@"'
    return ["sh", "-c", script, library, *job]


def unmeasured(rig):
    return [(lost.kinds, lost.count) for lost in rig.read(Lost) if lost.where == "runtime"]


@pytest.mark.parametrize("sdk", [False, True], ids=["alone", "with-rocprofiler-sdk"])
def test_a_queue_from_the_new_function_keeps_its_priority_and_mask(tmp_path, sdk):
    rig = Rig(tmp_path)
    job = hsa_job(f"next-queue:{HIGH_PRIORITY}", "kernels:300")
    done = rig.record(on_next_runtime(job, sdk=sdk))
    assert done.stdout == "priority 2\nmask f0f of 32\ndone\n"
    assert len(rig.check_kernels()) == 300
    assert ["newer than any" in text for text in rig.notices()] == [True]


def test_the_users_choice_for_rocprofiler_sdk_stands(tmp_path):
    rig = Rig(tmp_path, ROCPROFILER_QUEUE_INTERPOSITION=1)
    done = rig.record(on_next_runtime(hsa_job("next-queue:1", "kernels:3"), sdk=True))
    assert "set ROCPROFILER_QUEUE_INTERPOSITION=0" in done.stderr
    assert (len(rig.log("kernel")), rig.read(Kernel)) == (3, [])
    assert unmeasured(rig) == [(("kernel",), None)]


def test_a_slot_that_is_not_what_we_expect_is_left_alone(tmp_path):
    rig = Rig(tmp_path, NEXT_RUNTIME_SLOT=87)
    done = rig.record(on_next_runtime(hsa_job("next-queue:0", "kernels:3")))
    assert done.stdout == "priority 0\nmask f0f of 32\ndone\n"
    assert (len(rig.log("kernel")), rig.read(Kernel)) == (3, [])


def test_batch_copies_and_the_extended_dispatch_packet(tmp_path):
    rig = Rig(tmp_path)
    rig.record(on_next_runtime(hsa_job("extended", "batch-copies")))
    (kernel,) = rig.check_kernels()
    assert (kernel.name, kernel.grid, kernel.workgroup) == ("rig_shift", (320, 42, 11), (32, 2, 1))
    copies = sorted(rig.read(Copy), key=lambda copy: copy.time_ns)
    assert [(c.size_bytes, c.src_gpu_id, c.dst_gpu_id) for c in copies] == [
        (4096, 0, GPU),
        (1536, GPU, 0),
    ]
    for copy, line in zip(copies, rig.log("sdma_copy"), strict=True):
        assert copy.time_ns - 1000 <= line["begin_ns"] <= copy.time_ns + copy.duration_ns + 1000


def test_launches_with_no_kernels_are_said_to_be_unmeasured(tmp_path):
    rig = Rig(tmp_path, OTHER_TOOL="restore")
    tool = program("other_tool", "-shared", "-fPIC")
    script = 'HSA_TOOLS_LIB="$0 $HSA_TOOLS_LIB" exec hip_sample'
    done = rig.record(["sh", "-c", script, tool])
    assert "launched kernels that kfd-tracer could not see" in done.stderr
    assert (len(rig.log("kernel")), rig.read(Kernel)) == (10, [])
    assert unmeasured(rig) == [(("kernel",), None)]
