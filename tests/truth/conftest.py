import pytest

from support import histories


@pytest.fixture(scope="module", params=histories.SEEDS)
def history(request, tmp_path_factory):
    return histories.make(request.param, tmp_path_factory.mktemp("history"))
