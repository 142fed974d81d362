"""The `kfd_trace` fixture. pytest loads this at every start, so it imports next to nothing."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from tracer.testing.guard import TraceGuard


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "kfd_trace(story=None, sources=None): have the kfd_trace fixture play a "
        "tracer.testing.Story on a simulated GPU, or run these sources",
    )


@pytest.fixture
def kfd_trace(
    request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory
) -> Iterator["TraceGuard"]:
    """Trace what the GPU driver does to the test, as in `kfd_trace.fail_if("stalled>100ms")`."""
    from tracer.testing.guard import open_guard

    marker = request.node.get_closest_marker("kfd_trace")
    settings = marker.kwargs if marker else {}
    if marker and marker.args:
        raise TypeError("the kfd_trace marker takes only the keywords story and sources")
    with open_guard(tmp_path_factory.mktemp("kfd-trace"), **settings) as guard:
        yield guard
