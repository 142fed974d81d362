import time

import pytest


def _in_zone(name):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", name)
        time.tzset()
        yield
    time.tzset()


@pytest.fixture
def utc():
    yield from _in_zone("UTC")


@pytest.fixture
def an_hour_east():
    yield from _in_zone("CET-1")
