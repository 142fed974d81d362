import shutil
import signal
import tempfile
from pathlib import Path

import hypothesis
import pytest

pytest.register_assert_rewrite("support")

from support import need, need_program, standin  # noqa: E402
from tracer.kfd import native  # noqa: E402

# As a background job we would ignore these, and so would the commands that the tests interrupt.
for number in signal.SIGINT, signal.SIGQUIT, signal.SIGHUP:
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """pytest-trio takes a skip out of its exception group, and leaves the reason behind."""
    try:
        return (yield)
    except pytest.skip.Exception as skipped:
        cause = skipped.__context__
        while isinstance(cause, BaseExceptionGroup):
            cause = cause.exceptions[0]
        skipped.msg = skipped.msg or cause.msg
        skipped.args = (skipped.msg,)
        raise


@pytest.fixture
def open_folder():
    """A folder that every user can reach and write to, unlike `tmp_path`."""
    folder = Path(tempfile.mkdtemp(prefix="kfd-tracer-test-"))
    folder.chmod(0o777)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(params=["c", "python"])
def either_decoder(request, monkeypatch):
    """Run the test with the C part, and with the Python that stands in for it."""
    if request.param == "c":
        need(native.MODULE, "the C part is not built")
    else:
        monkeypatch.setattr(native, "MODULE", None)


@pytest.fixture(scope="session")
def standin_library(tmp_path_factory):
    need_program("gcc")
    return standin.build(tmp_path_factory.mktemp("standin"))


@pytest.fixture
def driver(tmp_path, standin_library):
    """Two GPUs on the stand-in for /dev/kfd."""
    return standin.StandIn(tmp_path / "driver", standin_library)
