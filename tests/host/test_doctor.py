"""`doctor` on this machine, and its reading of GPUs that are not here. test_vm.py has a driver."""

import json
import os

import pytest

from support import cli
from tracer import Gpu
from tracer.doctor import driver, layout
from tracer.doctor.findings import Check, Examination
from tracer.kfd.topology import Topology

IDS = """device gpus driver capability container counters xnack apu memory kernel_log incidents perf
causes native shim extras"""
ON = {"HSA_XNACK": "1"}


def gpus(*architectures):
    return [Gpu(gpu_id=number, architecture=name) for number, name in enumerate(architectures, 1)]


def test_json_has_every_check_and_a_remedy_for_every_gap():
    done = cli("doctor", "--json", env=os.environ | {"KFD_TRACER_NO_NATIVE": "1"})
    found = json.loads(done.stdout)
    checks = {check["id"]: check for check in found["checks"]}
    assert list(checks) == IDS.split() and done.stderr == ""
    assert checks["native"]["remedy"] == "unset KFD_TRACER_NO_NATIVE"
    assert all(check["remedy"] for check in checks.values() if check["status"] == "gap")
    assert os.path.exists("/dev/kfd") or not found["can_see"]["launched_events"]


def test_the_text_fits_the_terminal():
    lines = cli("doctor", env=os.environ | {"COLUMNS": "80"}).stdout.splitlines()
    assert lines[0] == "What can be seen here" and max(map(len, lines)) <= 80
    assert set(IDS.split()) <= {word for line in lines for word in line.split()[1:2]}


def test_a_gpus_name_stays_text():
    check = driver.check_gpus(Topology([Gpu(gpu_id=1, name="a\x1b[2J\nb")], 0, []))
    assert "1 of a\\x1b[2J\\nb" in "".join(layout.lines(Examination({}, [check]), 80))


@pytest.mark.parametrize(
    ("version", "status", "words"),
    [
        ((1, 1), "gap", "no events"),
        ((1, 3), "gap", "no stall, fault or migration"),
        ((1, 17), "note", "1 KiB"),
        ((1, 23), "ok", "KFD 1.23"),
    ],
)
def test_versions(version, status, words):
    check = driver.check_version(version)
    assert check.status == status and words in check.detail


@pytest.mark.parametrize(
    ("present", "noretry", "environment", "status", "remedy"),
    [
        (["gfx942"], "-1", ON, "ok", None),
        (["gfx90a"], "1", ON, "ok", None),
        (["gfx942"], "-1", {}, "gap", "HSA_XNACK=1"),
        (["gfx1100"], "-1", {}, "note", None),
        (["gfx90a", "gfx1036"], "-1", ON, "gap", "/dev/dri"),
        (["gfx908"], "1", ON, "gap", "amdgpu.noretry=0"),
        (["gfx908"], "-1", ON, "note", "amdgpu.noretry=0"),
        (["gfx908"], "0", ON, "ok", None),
    ],
)
def test_xnack_advice_suits_the_gpu(present, noretry, environment, status, remedy):
    check = driver.check_xnack(gpus(*present), noretry, environment)
    assert check.status == status
    assert remedy in check.remedy if remedy else check.remedy is None


def test_an_apu_is_told_from_its_discrete_twin():
    mi300a, mi300x = (Gpu(gpu_id=1, architecture="gfx942", device_id=n) for n in (0x74A0, 0x74A1))
    assert "no migration" in driver.check_apu([mi300a]).detail
    assert driver.check_apu([mi300x]).status == "ok"


def test_hidden_gpus_are_a_gap():
    assert driver.check_gpus(Topology(gpus("gfx90a"), 7, [])) == Check(
        "gpus",
        "gap",
        "1 GPU: 1 of gfx90a; a device cgroup hides 7 GPUs",
        "in a container, add --device /dev/dri; under Slurm, ask for them with --gpus",
    )
