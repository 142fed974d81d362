import pytest

from support import perf


@pytest.fixture(scope="session")
def workload(tmp_path_factory):
    perf.need_perf_events()
    return perf.build_workload(tmp_path_factory.mktemp("perf") / "workload", "-g")


@pytest.fixture
def sysfs(monkeypatch, tmp_path):
    return perf.use_sysfs(monkeypatch, tmp_path / "sys")


@pytest.fixture
def kernel(monkeypatch, sysfs):
    return perf.ModelKernel(monkeypatch)
