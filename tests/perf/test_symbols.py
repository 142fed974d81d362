"""Naming real samples, and refusing to where the file may be another."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import attrs
import pytest

from support import need_program, perf
from tracer import Batch, Header
from tracer.analysis.symbols import lookup as symbols
from tracer.analysis.symbols import worker
from tracer.analysis.symbols.lookup import Location, Symbols
from tracer.records import Mapping, Sample, TaskName
from tracer.sources import Samples

SOURCE = perf.WORKLOAD_SOURCE.read_text().splitlines()
LINE = next(number for number, line in enumerate(SOURCE, 1) if "THE FAULT" in line)


async def sampled(program, capfd, *arguments):
    """A recording of the workload, and the sample of its first page."""
    perf.need_perf_events()
    source = Samples("page-faults", callchain=True)
    sink = await perf.traced(source, command=[program, "1", *arguments])
    ((pid, _, address),) = perf.regions(capfd.readouterr().out)
    (sample,) = (s for s in sink.of(Sample) if (s.pid, s.address) == (pid, address))
    return sink.batches, sample


def locate(batches, sample):
    names = Symbols()
    for batch in batches:
        names.feed(batch)
    return names.locate(sample.pid, sample.ip, sample.time_ns), names.notes


@pytest.mark.parametrize(
    "build",
    ["gcc -g", "gcc -gdwarf-4 -no-pie", "gcc -g -gz", "gcc -g -Wl,--build-id=none", "clang -g"],
)
async def test_the_function_and_line_of_a_fault(tmp_path, capfd, build):
    compiler, *flags = build.split()
    program = perf.build_workload(tmp_path / "app", *flags, compiler=compiler)
    location, notes = locate(*await sampled(program, capfd))
    assert (str(location), notes) == (f"touch (workload.c:{LINE})", [])
    assert (location.path, Path(location.file).name) == (program, "workload.c")


async def test_a_forked_child_has_its_parents_code_and_a_call_chain(workload, capfd):
    batches, sample = await sampled(workload, capfd, "forks=1")
    assert sample.pid != batches[0].header.pid
    chain = [locate(batches, attrs.evolve(sample, ip=ip))[0] for ip in sample.callchain]
    assert chain[0].function == "touch"
    assert "main" in [location.function for location in chain if location]


async def test_without_debug_information(tmp_path, capfd):
    program = perf.build_workload(tmp_path / "app", "-g", "-Wl,--build-id")
    recorded = await sampled(program, capfd)
    objcopy = need_program("objcopy")
    subprocess.run([objcopy, "--only-keep-debug", program, tmp_path / "app.debug"], check=True)
    subprocess.run([objcopy, "--strip-debug", program], check=True)
    location, (note,) = locate(*recorded)
    assert str(location) == "touch (app)"
    assert "build it with -g" in note
    subprocess.run([objcopy, "--strip-all", program], check=True)
    assert str(locate(*recorded)[0]) == f"app+{location.offset_bytes:#x}"
    subprocess.run([objcopy, f"--add-gnu-debuglink={tmp_path}/app.debug", program], check=True)
    assert str(locate(*recorded)[0]) == f"touch (workload.c:{LINE})"


@pytest.mark.parametrize("build_id", ["sha1", "none"])
async def test_a_rebuilt_program_gives_no_wrong_names(tmp_path, capfd, build_id):
    program = perf.build_workload(tmp_path / "app", "-g", f"-Wl,--build-id={build_id}")
    recorded = await sampled(program, capfd)
    perf.build_workload(program, "-g", "-O0", f"-Wl,--build-id={build_id}")
    location, (note,) = locate(*recorded)
    assert location.function is None
    assert "not the file that was recorded" in note


async def test_without_the_extra(workload, capfd, monkeypatch):
    recorded = await sampled(workload, capfd)
    monkeypatch.setitem(sys.modules, "elftools", None)
    location, (note,) = locate(*recorded)
    assert str(location).startswith("workload+0x")
    assert "'symbols' extra" in note


async def test_a_damaged_program_never_raises(workload, tmp_path, capfd):
    program = Path(shutil.copy(workload, tmp_path / "app"))
    recorded = await sampled(str(program), capfd)
    whole, notes = program.read_bytes(), []
    reader = worker.shared_worker()  # held, so that one child serves all the rounds
    for at in range(0, len(whole), len(whole) // 60):
        program.write_bytes(whole[:at] + b"\xff" * 64 + whole[at + 64 :])
        location, said = locate(*recorded)
        assert location.path == str(program)
        notes += said
    assert any("not an ELF file" in note for note in notes)
    assert reader is worker.shared_worker()


async def test_the_caller_is_the_first_frame_outside_libc(workload, capfd):
    batches, sample = await sampled(workload, capfd)
    names = Symbols()
    for batch in batches:
        names.feed(batch)
    code = (m for batch in batches for m in batch.records(Mapping) if "x" in m.permissions)
    libc = next(mapping for mapping in code if "/libc.so" in (mapping.path or ""))
    stack = [libc.address + 64, sample.ip + 1]
    ip, location = names.caller(sample.pid, stack)
    assert (ip, str(location)) == (stack[1], f"touch (workload.c:{LINE})")
    assert [each.path for each in names.locate_stack(sample.pid, stack)] == [libc.path, workload]
    assert names.caller(sample.pid, stack[:1]) is None


def code(time_ns, path, pid=1):
    place = {"address": 0x1000, "size_bytes": 0x1000, "offset_bytes": 0}
    return Mapping(time_ns=time_ns, pid=pid, **place, permissions="r-xp", path=path)


def fed(*records, host=None):
    names = Symbols()
    names.feed(Batch(records, header=Header(host=host)))
    return names


def test_exec_and_later_mappings_change_what_an_address_means():
    names = fed(
        code(10, "/first"),
        TaskName(time_ns=15, pid=2, tid=2, name="a", cause="fork", parent_pid=1),
        code(20, "/second"),
        TaskName(time_ns=30, pid=2, tid=2, name="b", cause="exec"),
    )
    found = [names.locate(pid, 0x1008, at) for pid, at in [(1, 12), (1, None), (2, 25), (2, 35)]]
    assert [str(location) for location in found] == ["first+0x8", "second+0x8", "first+0x8", "None"]
    assert str(names.locate(1, 2**63 + 5)) == "[kernel]"


def test_only_this_hosts_regular_files_are_read(workload, tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo\x1b")
    for path, host, reason in [
        (workload, "elsewhere", "recorded on elsewhere"),
        (str(fifo), None, "fifo\\x1b: not a regular file"),
        ("/dev/zero", None, "not a regular file"),
        ("/proc/self/status", None, "not a regular file"),
        ("/sys/kernel/uevent_seqnum", None, "not a regular file"),
        ("/no/such", None, "No such file"),
        ("/a\0b", None, "null"),
    ]:
        names = fed(code(1, path), host=host)
        assert names.locate(1, 0x1000) == Location(path=path, offset_bytes=0)
        assert reason in names.notes[0]


def test_past_the_limit_no_stale_mapping_answers(monkeypatch):
    monkeypatch.setattr(symbols, "MAX_RECORDS", 2)
    names = fed(code(1, "/a"), code(2, "/b"), code(3, "/c"))
    assert names.locate(1, 0x1000, 2).path == "/b"
    assert names.locate(1, 0x1000, 3) is None
    assert "only the first 2" in names.notes[-1]


def test_names_stay_text():
    location = Location(path="/a", function="f\x1b[2J", file="/src/x\n.c", line=3)
    assert str(location) == "f\\x1b[2J (x\\n.c:3)"


FREES_A_VECTOR = """#include <cstdio>
#include <cstdlib>
#include <execinfo.h>
#include <vector>
__attribute__((noinline)) void operator delete(void *) noexcept {
    void *stack[16];
    for (int i = 1, count = backtrace(stack, 16); i < count; i++) printf("%p\\n", stack[i]);
}
int main(int argc, char **) {
    std::vector<char> buffer(argc << 20);
    fputs(buffer.data(), stdout);
    buffer = std::vector<char>();  // line 12
    fflush(stdout);
    _Exit(0);
}
"""


@pytest.mark.parametrize("build", ["g++ -O2", "g++ -O0", "g++ -O2 -gdwarf-4", "clang++ -O2"])
def test_a_call_from_a_template_has_the_jobs_own_line(tmp_path, build):
    compiler, *flags = build.split()
    program, source = tmp_path / "app", tmp_path / "app.cc"
    source.write_text(FREES_A_VECTOR)
    flags += [
        "-g",
        "-no-pie",
        "-fno-builtin",
        "-fno-sized-deallocation",
        "-Wl,-Ttext-segment=0x400000",
    ]
    subprocess.run([need_program(compiler), *flags, source, "-o", program], check=True)
    stack = [int(word, 16) for word in subprocess.check_output(program).split()]
    names = Symbols()
    place = {"address": 0x400000, "size_bytes": 1 << 20, "offset_bytes": 0, "path": str(program)}
    names.feed(Batch([Mapping(time_ns=0, pid=1, **place)]))
    _, location = names.caller(1, stack)
    assert str(location) == "main (app.cc:12)"
