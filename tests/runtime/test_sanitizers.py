"""The whole shim under the sanitizers, inside jobs on the newest runtime."""

import subprocess

import pytest

from support import ROOT, need_program, sanitizers
from support.runtime import NEWEST, Rig, hsa_job, program, python_job
from tracer.records import Allocation, Mark


@pytest.fixture(scope="module")
def sanitized(tmp_path_factory):
    """The words to put before a job, so that it loads a sanitized build of the shim."""
    gcc, shim = need_program("gcc"), tmp_path_factory.mktemp("shim") / "_shim.so"
    flags = "-O0 -g -shared -fPIC -pthread -D_GNU_SOURCE -fvisibility=hidden"
    flags += " -fsanitize=address,undefined -fno-sanitize-recover=all"
    sources = sorted(ROOT.glob("tracer/runtime/shim/*.c"))
    subprocess.run([gcc, *flags.split(), *sources, "-o", shim], check=True)
    library = subprocess.check_output([gcc, "-print-file-name=libasan.so"], text=True).strip()
    # The runtime leaks and mismatches its own allocations, and reserves a vast range of addresses.
    options = "detect_leaks=0:alloc_dealloc_mismatch=0:new_delete_type_mismatch=0"
    options += ":verify_asan_link_order=0:protect_shadow_gap=0"
    script = f'HSA_TOOLS_LIB={shim} ASAN_OPTIONS={options} LD_PRELOAD="$LD_PRELOAD {library}" "$@"'
    return [*sanitizers.fixed_addresses(), "sh", "-c", script, "sh"]


def test_queues_copies_and_batches(tmp_path, sanitized):
    rig = Rig(tmp_path, NEWEST, ROCM_RIG_KERNEL_US=5)
    steps = "threads:50 queues:20 copies:4 shared-copies:3 odd-copies own-times:1 extended gated:60"
    steps += " resize:1024 batches:700 reserve-by:1 batches:700 reserve-by:2 batches:700"
    steps += " reserve-by:0 unload load kernels:3 pin stop"
    rig.record([*sanitized, *hsa_job(*steps.split())])
    assert len(rig.check_kernels()) == 400 + 160 + 2 + 60 + 3 * 5600 + 3


def test_calls_allocations_and_ranges(tmp_path, sanitized):
    rig = Rig(tmp_path, NEWEST)
    said = rig.record([*sanitized, program("memory_job", version=NEWEST)]).stdout
    assert 0 < len(rig.read(Allocation)) <= said.count("allocation")
    rig.record([*sanitized, *python_job("ranges_job", "load_roctx", "start", "every_kind", "work")])
    assert len(rig.read(Mark)) == 6


@pytest.mark.parametrize("state", ["finished", "running"])
def test_a_graph_that_is_destroyed_while_its_handlers_lag(tmp_path, sanitized, state):
    """HIP 7.2 reads a graph's kernel names for any tracer, and must not have freed them by then."""
    rig = Rig(tmp_path, NEWEST, ROCM_RIG_KERNEL_US=5)
    assert rig.record([*sanitized, *python_job("graph_job", state)]).stdout == "done\n"
    assert len(rig.check_kernels()) == 1 + 8 * 50
