"""Every command, when a standard stream is a pipe with no reader, full, or closed."""

import os
import subprocess

import pytest

from support import cli
from support.logs import CAPTURES

PRINTING = [
    "top --duration 5s --interval 50ms",
    "tail --from LOG",
    "report LOG",
    "report --json LOG",
    "diff LOG LOG",
    "list",
    "completion bash",
]
WRITING = ["record --from LOG -o -", "report LOG --html -", "export LOG --format csv"]


def said(command, stdout, status, **options):
    words = [CAPTURES / "linux-6.1.raw" if word == "LOG" else word for word in command.split()]
    options = {"capture_output": False, "stdout": stdout, "stderr": subprocess.PIPE} | options
    return cli(*words, status=status, **options).stderr


@pytest.fixture
def unread():
    reader, writer = os.pipe()
    os.close(reader)
    yield writer
    os.close(writer)


@pytest.mark.parametrize("command", PRINTING)
def test_a_reader_that_has_had_enough_is_no_failure(command, unread):
    assert "pipe" not in said(command, unread, 0).lower()


def test_a_reader_that_has_had_enough_of_top_leaves_the_jobs_status(unread):
    job = "sh", "-c", "sleep 0.3; exit 7"
    cli("top", "--interval", "50ms", "--", *job, status=7, capture_output=False, stderr=unread)


@pytest.mark.parametrize("command", PRINTING + WRITING)
def test_a_full_stdout_is_said_once(command):
    with open("/dev/full", "w") as full:
        assert said(command, full, 1).count("No space left on device") == 1


@pytest.mark.parametrize("command", PRINTING[:2] + WRITING)
def test_a_closed_stdout_is_refused_before_its_number_is_used_again(command):
    assert "stdout is closed" in said(command, None, 1, preexec_fn=lambda: os.close(1))


@pytest.mark.parametrize("command", PRINTING[2:])
def test_a_closed_stdout_still_gives_the_status_of_an_answer(command):
    assert said(command, None, 0, preexec_fn=lambda: os.close(1)) == ""


@pytest.mark.parametrize("command", ["report -", "tail --from -"])
def test_a_closed_stdin_is_named(command):
    assert "standard input is closed" in said(command, None, 1, preexec_fn=lambda: os.close(0))


@pytest.mark.parametrize("command", ["tail", "top"])
def test_with_stderr_closed_nothing_goes_into_the_jobs_stdout(command):
    assert cli(command, "--", "echo", "ran", status=1, preexec_fn=lambda: os.close(2)).stdout == ""
