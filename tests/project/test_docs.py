"""The docs' commands and snippets, and the examples, are run."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import click
import pytest

import tracer
from support import ROOT, need, need_program
from tracer import cli
from tracer.records.schema import KINDS
from tracer.testing import SimulatedGpu

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(
    r"^(<!-- not run: [^\n]+ -->\n)?```(sh|python)\n(.*?)^```", re.MULTILINE | re.DOTALL
)
# Pieces of what a page's commands print, with "..." on a line between them.
OUTPUT = re.compile(r"^<!-- in the output -->\n```text\n(.*?)^```", re.MULTILINE | re.DOTALL)
ENV = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}


@pytest.fixture
def scratch(tmp_path):
    """What the docs take for granted: ./app, the examples, and three simulated recordings."""
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (app := tmp_path / "app").write_text("#!/bin/sh\nsleep 0.1\n")
    app.chmod(0o755)
    for name in "trace", "before", "after":
        sinks = [tracer.sinks.File(tmp_path / f"{name}.msgpack")]
        with tracer.sync.open_trace(sources=[SimulatedGpu(paced=False)], sinks=sinks):
            pass
    return tmp_path


def run(command, cwd):
    done = subprocess.run(
        command, cwd=cwd, env=ENV, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    assert done.returncode == 0, (command, done.stderr)
    assert "Traceback" not in done.stderr
    return done.stdout


def check_options(line):
    """For a command that cannot run here: every option of ours in it must exist."""
    if found := re.search(r"kfd-tracer ([a-z]+)([^|>#&]*)", line):
        command = cli.root.get_command(click.Context(cli.root), found[1])
        known = {option for parameter in command.params for option in parameter.opts}
        words = shlex.split(found[2].split(" -- ")[0].rstrip("\\"))
        assert {word for word in words if re.fullmatch(r"--?[a-z-]+", word)} <= known, line


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_blocks(page, scratch):
    if "--sample" in page.read_text() or "Counter" in page.read_text():
        need(counts_faults(), "perf_event is not allowed here")
    printed = []
    for not_run, language, code in BLOCK.findall(page.read_text()):
        if language == "python":
            compile(code, page.name, "exec") if not_run else run(
                [sys.executable, "-c", code], scratch
            )
        elif not_run:
            for line in code.splitlines():
                check_options(line)
        else:
            printed += run([need_program("bash"), "-euo", "pipefail", "-c", code], scratch).split()
    for block in OUTPUT.findall(page.read_text()):
        for piece in block.split("\n...\n"):
            assert " ".join(piece.split()) in " ".join(printed)


def counts_faults():
    try:
        with tracer.sync.open_trace(sources=[tracer.sources.Counters(["page-faults"])]):
            return True
    except tracer.UnavailableError:
        return False


def test_every_link_leads_somewhere():
    links = [
        (page, link)
        for page in PAGES
        for link in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text())
    ]
    assert len(links) > 50
    for page, link in links:
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), (page.name, link)
        if anchor:
            titles = re.findall(r"^#+ (.+)", target.read_text(), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
            assert anchor in anchors, (page.name, link)


def test_every_kind_and_option_is_in_the_docs():
    text = "".join(page.read_text() for page in PAGES)
    commands = [cli.root.get_command(click.Context(cli.root), name) for name in cli.COMMANDS]
    options = {p.opts[-1] for c in commands for p in c.params if isinstance(p, click.Option)}
    assert [name for name in [*options, *(f"`{k.kind}`" for k in KINDS)] if name not in text] == []


def test_ci_runs_the_readmes_test_command():
    (command,) = re.findall(r"^.*\.venv/bin/nox$", PAGES[0].read_text(), re.MULTILINE)
    assert command in (ROOT / ".ci/run").read_text().splitlines()


@pytest.mark.parametrize(
    ("example", "output"),
    [
        ("stall_alarm.py ./app", "[simulated] GPU 1001 stopped the job for 1.2 s: userptr"),
        ("record_own_process.py run.msgpack", "counters: {'task-clock"),
        ("live_tail.py", "1.2 s  userptr, 2 retries"),
    ],
)
def test_an_example(example, output, scratch):
    if tracer.list_gpus():
        pytest.skip("this expects the simulated GPU, and there is a real one")
    need(counts_faults(), "perf_event is not allowed here")
    name, *arguments = example.split()
    assert output in run([sys.executable, ROOT / "examples" / name, *arguments], scratch)
