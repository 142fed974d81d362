"""`doctor` says one thing about page faults, whatever the GPU."""

import pytest

from tracer import Gpu
from tracer.doctor import driver


def test_an_apu_without_xnack_is_not_told_to_expect_faults():
    gpus = [Gpu(gpu_id=1, architecture="gfx1151")]
    assert "no page fault is ever reported" in driver.check_xnack(gpus, "-1", {}).detail
    apu = driver.check_apu(gpus).detail
    assert "no migration" in apu and "fault" not in apu


@pytest.mark.parametrize(("environment", "status"), [({}, "ok"), ({"HSA_XNACK": "0"}, "gap")])
def test_noretry_0_turns_xnack_on_unless_the_job_turns_it_off(environment, status):
    gpus = [Gpu(gpu_id=1, architecture="gfx942")]
    assert driver.check_xnack(gpus, "0", environment).status == status
