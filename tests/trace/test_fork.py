"""A forked child holds nothing of a trace, and leaving the block there does nothing."""

import os
import subprocess
import sys

import pytest

from support import TESTS, standin
from tracer.files import forks


@pytest.mark.parametrize("program", ["sync", "asyncio", "trio", "pool"])
def test_a_program_that_forks(program, tmp_path, standin_library):
    driver = standin.StandIn(tmp_path / "driver", standin_library, gpus=1)
    # Python 3.12 and later warn of any fork in a process with threads.
    command = [sys.executable, "-Wignore::DeprecationWarning", TESTS / "trace/forking.py", program]
    done = subprocess.run(
        command, cwd=tmp_path, env=driver.env, capture_output=True, text=True, timeout=120
    )
    assert (done.stdout, done.stderr) == ("ok\n", "")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_number_that_has_been_reused_is_left_to_the_child(tmp_path):
    fd = forks.private(os.open(tmp_path, os.O_RDONLY))
    with open(tmp_path / "theirs", "w") as theirs:
        os.dup2(theirs.fileno(), fd)
        child = os.fork()
        if not child:
            os._exit(os.write(fd, b"kept"))
        os.waitpid(child, 0)
    forks.close(fd)
    assert (tmp_path / "theirs").read_text() == "kept"
