"""A full queue changes neither the job's result nor the order of its kernels, on any runtime."""

import pytest

from support.runtime import HIP_VERSIONS, NEWEST, VERSIONS, Rig, hsa_job
from tracer.records import DispatchCounters


def check_order(rig, count):
    """The job numbers its kernels in their widths."""
    numbers = list(range(1, count + 1))
    assert [line["grid"][0] for line in rig.log("kernel")] == numbers
    kernels = sorted(rig.check_kernels(), key=lambda kernel: kernel.dispatch_id)
    assert [kernel.grid[0] for kernel in kernels] == numbers
    queued = [kernel.dispatch_ns for kernel in kernels]
    assert queued == sorted(queued)


@pytest.mark.parametrize("version", VERSIONS)
def test_order_with_a_full_queue(tmp_path, version):
    rig = Rig(tmp_path, version, ROCM_RIG_KERNEL_US=20)
    # Then on a larger queue, where long batches wait and wrap round its end.
    steps = "in-order:500", "batches:50", "resize:1024", "in-order:5000", "batches:700"
    assert rig.record(hsa_job(*steps)).stdout == "done\n"
    check_order(rig, 500 + 8 * 50 + 5000 + 8 * 700)


@pytest.mark.parametrize("way", [1, 2], ids=["compare-and-swap", "store"])
def test_long_batches_however_their_places_are_taken(tmp_path, way):
    rig = Rig(tmp_path, NEWEST, ROCM_RIG_KERNEL_US=5)
    rig.record(hsa_job("resize:1024", f"reserve-by:{way}", "batches:700", "batches:1024"))
    check_order(rig, 8 * 700 + 8 * 1024)


@pytest.mark.parametrize("version", HIP_VERSIONS)
def test_a_queue_that_fills_while_the_gpu_stands_still(tmp_path, version):
    # These fit the job's queue. With the packets that we add, they do not fit the hardware's.
    rig = Rig(tmp_path, version, ROCM_RIG_KERNEL_US=5)
    rig.record(hsa_job("gated:60", "resize:1024", "gated:1000", "gated:1000", "gated:900"))
    check_order(rig, 2960)


def test_batches_with_counters(tmp_path):
    rig = Rig(tmp_path, NEWEST, counters=True, ROCM_RIG_KERNEL_US=5)
    rig.record(hsa_job("batches:50", "gated:60"), ["--gpu-counters=SQ_WAVES"])
    check_order(rig, 460)
    assert len(rig.read(DispatchCounters)) == 460
