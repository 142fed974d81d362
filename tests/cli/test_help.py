"""What someone sees who does not know the commands yet."""

import re

import pytest

from support import cli


@pytest.mark.parametrize(
    ("typed", "advice"),
    [
        ("reprot", "try kfd-tracer report"),
        ("Record", "try kfd-tracer record"),
        ("analyse", "try kfd-tracer report"),
        ("/bin/sh", "run kfd-tracer record -- /bin/sh"),
        ("notes.txt", "run kfd-tracer report notes.txt"),
        ("xyzzy", "there is no command 'xyzzy' (see kfd-tracer --help)"),
    ],
)
def test_a_mistyped_command_gets_the_nearest_one(typed, advice, tmp_path):
    (tmp_path / "notes.txt").touch()
    (line,) = cli(typed, status=2, cwd=tmp_path).stderr.splitlines()
    assert advice in line


def test_records_help_is_in_groups_and_begins_with_the_few_that_most_people_need():
    text = cli("record", "--help").stdout
    first, *others = re.split(r"^[A-Z][^\n]*:\n(?=  -)", text, flags=re.MULTILINE)[1:]
    assert "Most used:" in text
    assert re.findall(r"^  (-[\w-]+)", first, re.MULTILINE)[:3] == ["-o", "--force", "--pid"]
    assert len(others) >= 6
