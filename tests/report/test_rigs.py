"""Reports on what the real driver code and the real runtime gave a recording."""

import json
import sys
from collections import Counter
from pathlib import Path

from support import cli, in_vm
from support.runtime import Rig


def test_a_job_in_the_vm_is_diagnosed_and_the_drivers_counters_agree(open_folder):
    in_vm(sys.executable, Path(__file__).with_name("in_vm.py"), share=open_folder, user="nobody")
    report = json.loads(cli("report", "--json", open_folder / "trace.msgpack").stdout)
    (process,) = report["processes"]
    assert sorted(found["id"] for found in report["findings"]) == [
        "ping-pong",
        "vram-oversubscribed",
    ]
    assert (process["stalls"], process["retries"]) == (1, 1)
    assert process["bytes_to_gpu"] == process["driver"]["bytes_to_gpu"] == 20 << 20
    assert process["stalled_ns"] >= 6 * 10**8
    assert process["driver"]["agrees"]


def test_kernels_and_copies_equal_the_rigs_log(tmp_path):
    rig = Rig(tmp_path)
    rig.record(["hsa_sample", "3"])
    (process,) = json.loads(cli("report", "--json", rig.recording).stdout)["processes"]
    runs, times = Counter(), Counter()
    for line in rig.log("kernel"):
        runs[name := line["symbol"].removesuffix(".kd")] += 1
        times[name] += line["end_ns"] - line["begin_ns"]
    assert {kernel["name"]: kernel["count"] for kernel in process["kernels"]} == runs
    for kernel in process["kernels"]:
        assert abs(kernel["total_ns"] - times[kernel["name"]]) <= 2000 * kernel["count"]
    copied = sum(line["bytes"] for line in rig.log("sdma_copy"))
    assert sum(way["size_bytes"] for way in process["copies"]) == copied > 0
