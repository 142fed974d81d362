"""A user's own subclass of Record is a record."""

import subprocess
import sys
from typing import Any, Literal

import attrs
import click
import msgpack
import pytest

import tracer
from support import cli, json_lines, recordings
from support.logs import parse
from tracer import Batch, records, sinks
from tracer.cli.inputs import parse_kinds_in
from tracer.recording import frames
from tracer.records.filters import Filter


@attrs.frozen(kw_only=True)
class QueueDepth(records.Record):
    pid: int
    depth: "int | None"
    load: float = 0.5
    is_full: bool = False
    state: Literal["idle", "busy"] = "busy"
    queue: str | None = "=main"
    waits: tuple[float, ...] = (0.25, 1)
    extra: dict[str, Any] = attrs.field(factory=lambda: {"a": [1]})


@attrs.frozen(slots=False)
class Heartbeat(records.Record):
    kind = "mine.beat"
    number: int


WRITTEN = [
    QueueDepth(time_ns=1, pid=7, depth=3),
    records.QueueEvict(time_ns=2, pid=7, gpu_id=1, trigger="svm"),
    Heartbeat(5, time_ns=3),
    QueueDepth(time_ns=4, pid=8, depth=None, queue=None),
]


def read(path):
    with tracer.read(path) as recording:
        return [record for batch in recording.batches(spans=False) for record in batch]


async def test_it_reaches_subscribers_and_files_and_reads_back_as_its_class(tmp_path):
    async def source(feed, *, task_status):
        task_status.started()
        await feed.send(WRITTEN)

    file, recorder = sinks.File(tmp_path / "a.msgpack.zst"), sinks.FlightRecorder(tmp_path / "f")
    async with (
        tracer.open_trace(sources=[source], sinks=[file, recorder]) as trace,
        trace.subscribe(QueueDepth, pid=7) as depths,
    ):
        assert [record async for record in depths] == WRITTEN[:1]
    assert read(tmp_path / "a.msgpack.zst") == read(tmp_path / "f") == WRITTEN


def test_where_its_class_is_not_imported_it_is_generic(tmp_path):
    path = recordings.write(tmp_path / "a.msgpack", WRITTEN)
    code = (
        "import sys, attrs, tracer\n"
        "with tracer.read(sys.argv[1]) as recording:\n"
        "    found = recording.records(tracer.records.Generic)\n"
        "    print([(each.kind, attrs.asdict(each)) for each in found])"
    )
    printed = subprocess.check_output([sys.executable, "-c", code, path], text=True)
    ours = [each for each in WRITTEN if not isinstance(each, records.QueueEvict)]
    assert eval(printed) == [(each.kind, attrs.asdict(each)) for each in ours]
    assert [each.kind for each in ours[:2]] == ["queue_depth", "mine.beat"]


def changed(tmp_path, change):
    path = recordings.write(tmp_path / "a.msgpack", [Heartbeat(5, time_ns=3)])
    with open(path, "rb") as file:
        bodies = [frame[3] for frame in msgpack.Unpacker(file)]
    change(bodies[1]["tables"][0])
    return parse(*(frames.wrap(msgpack.packb(body)) for body in bodies))


def test_a_class_whose_fields_have_changed_does_not_get_the_old_records(tmp_path):
    def rename(table):
        table["fields"][1][0] = "count"
        table["columns"]["count"] = table["columns"].pop("number")

    (found,), _ = changed(tmp_path, rename)
    assert (isinstance(found, records.Generic), found.kind, found.count) == (True, "mine.beat", 5)


@pytest.mark.parametrize("name", ["a=print(1)", "../up", "__class__", "class", "", 7, "kind"])
def test_a_crafted_name_is_damage(tmp_path, name):
    def field(table):
        table["fields"][1][0] = name

    found, parser = changed(tmp_path, field)
    assert ([type(each) for each in found], parser.complete) == ([records.Lost], False)


def test_a_crafted_kind_is_damage(tmp_path):
    found, parser = changed(tmp_path, lambda table: table.update(kind="../../up"))
    assert ([type(each) for each in found], parser.complete) == ([records.Lost], False)


def test_filters_know_whose_it_is():
    assert list(Filter(pids=[8])(Batch(WRITTEN))) == WRITTEN[2:]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"__annotations__": {"items": set[int]}}, "cannot be set"),
        ({"__annotations__": {"either": int | str}}, "cannot be int"),
        ({"__annotations__": {"pid": str}}, "pid must be an int"),
        ({"__annotations__": {"host": str}}, "cannot be called 'host'"),
        ({"kind": "stall"}, "is taken"),
    ],
)
def test_a_class_that_cannot_be_stored_is_told_why(body, message):
    kind = attrs.frozen(kw_only=True)(type("Mine", (records.Record,), body))
    with pytest.raises(TypeError, match=message):
        Batch([kind(**dict.fromkeys(attrs.fields_dict(kind)))])


def test_a_forgotten_decorator_is_named():
    class Plain(records.Record):
        depth: int

    with pytest.raises(TypeError, match=r"needs the decorator @attrs\.frozen"):
        Batch([Plain(time_ns=1)])


def test_the_commands_show_it_without_its_class(tmp_path):
    path = recordings.write(tmp_path / "a.msgpack", WRITTEN)
    assert "depth=3" in cli("tail", "--from", path).stdout
    lines = json_lines(cli("tail", "--from", path, "--json", "--kind", "queue_depth").stdout)
    assert [line["kind"] for line in lines] == ["queue_depth", "queue_depth"]
    rows = json_lines(cli("export", path, "--format", "jsonl", "--kind", "queue_depth").stdout)
    assert [(row["kind"], row["depth"]) for row in rows] == [("queue_depth", n) for n in (3, None)]


def test_an_option_can_name_it(tmp_path):
    path = str(recordings.write(tmp_path / "a.msgpack", WRITTEN))
    assert parse_kinds_in(path, ["mine.beat,stall"], "--kind") == [Heartbeat, records.Stall]
    with pytest.raises(click.UsageError, match="no kind 'mine'"):
        parse_kinds_in(path, ["mine"], "--kind")
