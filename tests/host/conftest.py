import pytest

from tracer.host import counters
from tracer.host.privileges import in_first_namespace


@pytest.fixture
def kfd_proc(tmp_path, monkeypatch):
    """Stands where the driver's folder of processes does. The VM's tests use a kernel's."""
    if not in_first_namespace("pid"):
        pytest.skip("in a container, the driver's pids are not ours; the VM's tests cover both")
    root = tmp_path / "proc"
    root.mkdir()
    monkeypatch.setattr(counters, "KFD_PROC", str(root))
    return root
