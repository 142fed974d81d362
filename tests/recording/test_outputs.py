"""Every way of opening an output: whose links it follows, and who may read the result."""

import contextlib
import os
import stat
import time

import pytest
import trio
import trio.testing

import tracer
from support import need
from support.fleet import faults, feeding
from tracer import OutputError, files, sinks

NOBODY = 65534


@pytest.fixture
def as_root():
    need(os.geteuid() == 0, "needs root")


def write_in_turn(path):
    with contextlib.closing(files.Output(path, force=True)) as output:
        output.write(b"new")


def append(path):
    with files.open_appending(str(path)) as file:
        file.write("new")


def replace(path):
    with files.replacing(str(path), force=True) as file:
        file.write(b"new")


def fill(path):
    with files.filling_folder(str(path), "*/*.part", force=True) as scratch:
        os.mkdir(f"{scratch}/host")
        with open(f"{scratch}/host/0.part", "w") as file:
            file.write("new")


def record(path, **options):
    async def main():
        async with feeding(sinks.FlightRecorder(path, **options)) as feed:
            await feed.send(faults(0, 20_000))

    trio.run(main)


def link(path, target, uid):
    path.symlink_to(target)
    os.lchown(path, uid, uid)
    return path


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("write", [write_in_turn, append, replace, fill, record])
def test_root_refuses_another_users_link_and_follows_its_own(as_root, tmp_path, write):
    (precious := tmp_path / "precious").mkdir()
    (precious / "file").write_bytes(b"old")
    target = precious if write in (fill, record) else precious / "file"
    theirs = link(tmp_path / "theirs", target, NOBODY)
    for path in (
        theirs,
        link(tmp_path / "ours-to-theirs", "theirs", 0),
        link(tmp_path / "dangling", precious / "absent", NOBODY),
        link(tmp_path / "on-the-way", precious, NOBODY) / "out",
    ):
        with pytest.raises(OutputError, match="symbolic link of another user"):
            write(path)
        assert contents(precious) == {precious / "file": b"old"}
    write(link(tmp_path / "ours", target, 0))
    assert contents(precious) != {precious / "file": b"old"}


def test_a_link_inside_an_exports_folder_is_refused_too(as_root, tmp_path):
    for name in "out", "precious":
        (tmp_path / name).mkdir()
    (tmp_path / "precious" / "0.part").write_bytes(b"old")
    link(tmp_path / "out" / "host", tmp_path / "precious", NOBODY)
    with pytest.raises(OutputError, match="symbolic link of another user"):
        fill(tmp_path / "out")
    assert (tmp_path / "precious" / "0.part").read_bytes() == b"old"


def test_whoever_ran_sudo_may_have_a_link_to_a_folder(as_root, tmp_path, monkeypatch):
    monkeypatch.setenv("SUDO_UID", str(NOBODY))
    (tmp_path / "scratch").mkdir()
    write_in_turn(link(tmp_path / "data", "scratch", NOBODY) / "out")
    with pytest.raises(OutputError, match="symbolic link of another user"):
        write_in_turn(link(tmp_path / "last", "scratch/out", NOBODY))


@pytest.mark.parametrize("write", [write_in_turn, append, replace])
def test_a_descriptors_name_and_a_loop_of_links(tmp_path, write):
    ours, theirs = os.pipe()
    with open(ours, "rb", 0) as pipe, open(theirs, "wb"):
        write(f"/dev/fd/{theirs}")
        assert pipe.read(9) == b"new"
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(OutputError, match="Too many levels"):
        write(tmp_path / "loop")


def access(path):
    status = path.stat()
    return status.st_uid, status.st_gid, stat.S_IMODE(status.st_mode)


def test_a_group_can_read_the_folder_and_every_rotated_file(as_root, tmp_path):
    record(tmp_path / "flight", group=NOBODY, max_bytes=400_000)
    found = list((tmp_path / "flight").iterdir())
    assert len(found) > 2
    assert set(map(access, found)) == {(0, NOBODY, 0o640)}
    assert access(tmp_path / "flight") == (0, NOBODY, 0o750)


async def test_an_owner_gets_a_new_or_an_overwritten_recording(as_root, tmp_path):
    (tmp_path / "old").write_bytes(b"old")
    for name in "new", "old":
        async with feeding(sinks.File(tmp_path / name, force=True, owner="nobody")) as feed:
            await feed.send(faults(0, 1))
        assert access(tmp_path / name)[::2] == (NOBODY, 0o600)


def test_an_unknown_group_leaves_nothing_behind(tmp_path):
    with pytest.raises(OutputError, match="no group called 'no such'") as caught:
        files.Output(tmp_path / "a", group="no such")
    assert (caught.value.remedy, list(tmp_path.iterdir())) == ("`getent group` lists them", [])


def test_an_unreadable_recording_suggests_sudo(as_root, tmp_path):
    write_in_turn(tmp_path / "a.msgpack")
    os.seteuid(NOBODY)
    try:
        with pytest.raises(tracer.InputError, match=r"Permission denied.*sudo"):
            list(tracer.read(tmp_path / "a.msgpack"))
    finally:
        os.seteuid(0)


@pytest.mark.parametrize("make", [sinks.File, sinks.FlightRecorder])
def test_a_slow_disk_does_not_make_a_virtual_clock_jump(tmp_path, monkeypatch, make):
    write = os.write

    def slowly(fd, data):
        time.sleep(0.02)
        return write(fd, data)

    async def main():
        async with feeding(sink) as feed:
            for number in range(3):
                await feed.send(faults(number, 1))
                await trio.sleep(60)

    sink = make(tmp_path / "out")
    monkeypatch.setattr(files.outputs, "write_all", slowly)
    trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))
    with tracer.read(tmp_path / "out") as recording:
        assert list(recording.records(tracer.records.FaultStart)) == faults(0, 3)
    assert recording.complete
    assert (sink.statistics().written_records, sink.statistics().missed_records) == (3, 0)
    assert sink.statistics().written_bytes > 0
