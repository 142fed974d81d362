"""`--sink NAME`, with the example built and installed by pip."""

import os
import shutil
import subprocess
import sys

import pytest

from support import ROOT, cli
from support import exports as made
from support.exports import GPU, MS
from support.recordings import write_batches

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
    ("sink", "status", "text"),
    [
        ("nope", 2, "no sink named 'nope' is installed (there is broken, count,"),
        ("count=1", 2, "takes no argument"),
        ("picky", 2, "write --sink picky=ARGUMENT"),
        ("picky=x", 2, "--sink picky: x is not a level"),
        ("broken", 1, "No module named 'absent'): reinstall or update others"),
        ("twice", 1, "others and rival each have a sink named twice"),
        ("number", 1, "gives no sink"),
        ("plain", 1, "the sink plain failed (TypeError"),
        ("stall-log=no/folder", 1, "the sink stall-log failed (FileNotFoundError"),
    ],
)
def test_each_mistake_gets_one_line(run, sink, status, text):
    done = run("record", "--from", "in.msgpack", "--sink", sink, status=status)
    (line,) = done.stderr.splitlines()
    assert text in line
