import shutil
import tempfile
from pathlib import Path

import hypothesis
import pytest

pytest.register_assert_rewrite("support")

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture
def open_folder():
    """A folder that every user can reach and write to, unlike `tmp_path`."""
    folder = Path(tempfile.mkdtemp(prefix="kfd-tracer-test-"))
    folder.chmod(0o777)
    yield folder
    shutil.rmtree(folder)
