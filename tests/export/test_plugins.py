"""`--sink NAME`, with the example built and installed by pip."""

import importlib.util
import os
import shutil
import subprocess
import sys

import click
import pytest

from support import ROOT, cli, need
from support import exports as made
from support.exports import GPU, MS
from support.recordings import write_batches
from tracer import TracerError
from tracer.cli.options.plugins import PluginOptions
from tracer.cli.plan import Plan

OTHERS = """
async def count(batches):
    print("counted", sum([len(batch) async for batch in batches]))

async def events(batches):
    await count(batches)
events.spans = False

async def crash(batches):
    raise RuntimeError("bad\\x1b[2J\\nluck")

def picky(level):
    raise ValueError(f"{level} is not a level")

def plain():
    return lambda batches: None

number = 7
"""


def declare(site, package, **points):
    info = site / f"{package}-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1\n")
    lines = (f"{name} = {value}\n" for name, value in points.items())
    (info / "entry_points.txt").write_text("[kfd_tracer.sinks]\n" + "".join(lines))


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    need(importlib.util.find_spec("pip"), "pip is not installed in this environment")
    site, source = tmp_path_factory.mktemp("site"), tmp_path_factory.mktemp("source")
    shutil.copytree(ROOT / "examples/sink-plugin", source, dirs_exist_ok=True)
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--target", site, source], check=True
    )
    (site / "others.py").write_text(OTHERS)
    names = "count", "events", "crash", "picky", "plain", "number"
    points = {name: f"others:{name}" for name in names}
    declare(site, "others", **points, broken="absent:sink", twice="others:count")
    declare(site, "rival", twice="rival:sink")
    return site


@pytest.fixture
def run(site, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_batches("in.msgpack", made.trace(made.stall(0, 5 * MS)))
    return lambda *arguments, **options: cli(
        *arguments, env=os.environ | {"PYTHONPATH": str(site)}, **options
    )


def test_the_example_logs_stalls(run, tmp_path):
    run("record", "--from", "in.msgpack", "--sink", "stall-log=a=b.log")
    assert (tmp_path / "a=b.log").read_text() == f"pid 1 stalled on GPU {GPU} for 5 ms\n"
    assert not (tmp_path / "trace.msgpack").exists()
    assert "stall" in run("tail", "--from", "in.msgpack", "--sink", "stall-log").stdout
    assert (tmp_path / "stalls.log").read_text() == (tmp_path / "a=b.log").read_text()


def test_a_sink_may_be_a_function_and_may_decline_spans(run):
    done = run("record", "--from", "in.msgpack", "--sink", "count", "--sink", "events")
    assert sorted(done.stdout.splitlines()) == ["counted 2", "counted 3"]


def test_a_sink_that_fails_leaves_the_job_and_the_recording(run, tmp_path):
    done = run("record", "-o", "out.msgpack", "--sink", "crash", "--", "touch", "ran", status=1)
    assert done.stderr.count("the sink crash failed (RuntimeError: bad\\x1b[2J\\nluck)") == 1
    assert (tmp_path / "ran").exists()
    run("export", "out.msgpack", "--format", "jsonl", "--strict")


@pytest.mark.parametrize(
    ("sink", "error", "text"),
    [
        ("nope", click.UsageError, "no sink named 'nope' is installed .there is broken, count,"),
        ("count=1", click.UsageError, "takes no argument"),
        ("plain=1", click.UsageError, "takes no argument"),
        ("picky", click.UsageError, "write --sink picky=ARGUMENT"),
        ("picky=x", click.UsageError, "--sink picky: x is not a level"),
        ("broken", TracerError, "No module named 'absent'.: reinstall or update others"),
        ("twice", TracerError, "others and rival each have a sink named twice"),
        ("number", TracerError, "gives no sink"),
    ],
)
def test_mistakes_are_found_before_anything_runs(site, monkeypatch, sink, error, text):
    monkeypatch.syspath_prepend(site)
    with pytest.raises(error, match=text):
        PluginOptions(plugin_sinks=(sink,)).configure(Plan())


def test_a_sink_that_cannot_start_gets_one_line_and_the_job_is_not_run(run, tmp_path):
    done = run("record", "--sink", "stall-log=no/folder", "--", "touch", "ran", status=1)
    assert "the sink stall-log failed (FileNotFoundError" in done.stderr.splitlines()[-1]
    assert not (tmp_path / "ran").exists()
