import os

import pytest

from support.fleet import NatsServer


@pytest.fixture(autouse=True)
def _no_login_of_the_users(monkeypatch):
    for name in [name for name in os.environ if name.startswith("NATS_")]:
        monkeypatch.delenv(name)


@pytest.fixture(autouse=True)
def _brief_hold(monkeypatch):
    monkeypatch.setattr("tracer.fleet.order.HOLD_SECONDS", 0.02)


@pytest.fixture
def broker(tmp_path):
    with NatsServer(tmp_path) as server:
        yield server.start()
