"""Unwinding real samples. A sleep's context switch stands in for an eviction: both are deep in
the kernel, with the task's user registers and stack saved, and this one needs no probe."""

import contextlib
import os
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support import need_program, perf
from tracer.analysis.symbols.lookup import Symbols
from tracer.perf import events, syscall
from tracer.perf.probes import eh_frame, hits
from tracer.perf.probes.culprits import Identified, Inspector
from tracer.perf.probes.elf_file import ElfFile
from tracer.perf.probes.python_frames import PythonLines
from tracer.perf.probes.user_stacks import Unwinder
from tracer.perf.ring import Ring
from tracer.records import StallCause

C_SOURCE = r"""
#include <alloca.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

__attribute__((noinline)) static int inner(int bytes)
{
	char *room = memset(alloca(bytes), 1, bytes);
	usleep(2000); /* THE CALL */
	__asm__ volatile("" : : "r"(room) : "memory");
	return 1;
}

__attribute__((noinline)) static int outer(int bytes)
{
	volatile int result = inner(bytes);
	return result;
}

int main(int count, char **words)
{
	puts("ready"), fflush(stdout), getchar();
	for (int round = 0; round < 3; round++)
		outer(count * 100);
	puts("done"), fflush(stdout), getchar();
}
"""
# It sleeps at each of PYTHON_LINES.
PYTHON_SOURCE = """\
import os, time
def plain():
    time.sleep(0.002)
def spread(seconds):
    [len(str(n)) for n in range(9)]
    time.sleep(
        1 *
        seconds,
    )
class Ünï:
    def méthod(self):
        for _ in range(30):  # enough for the interpreter to specialise the call
            time.sleep(0.001)
def generator():
    yield time.sleep(0.002)
print("ready", flush=True); os.read(0, 1)
plain()
spread(0.002)
Ünï().méthod()
next(generator())
sorted([0.002], key=lambda seconds: time.sleep(seconds))
time.sleep(*[0.002])
print("done", flush=True); os.read(0, 1)
"""
PYTHON_LINES = [
    ("plain", 3),
    ("spread", 6),
    ("méthod", 13),
    ("generator", 15),
    ("<lambda>", 21),
    ("<module>", 22),
]


@contextlib.contextmanager
def sleeps_of(*command):
    """Give the hits of a program's context switches, while it still runs."""
    perf.need_perf_events()
    perf.need_privilege()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(command, **pipes) as child, contextlib.ExitStack() as stack:
        stack.callback(child.kill)
        child.stdout.readline()
        mode = hits.mode(user=True)
        fd = syscall.open_event(syscall.pack(events.built_in("cs"), mode), child.pid, -1)
        stack.callback(syscall.close, fd)
        ring = stack.enter_context(contextlib.closing(Ring(fd, 4 << 20)))
        child.stdin.write(b"\n")
        child.stdout.readline()
        yield child, hits.decode(ring.take(), hits.Point.EVICTION, mode.sample_type, 0).hits


def completed(inspector, hit):
    record = StallCause(time_ns=None, pid=hit.pid, cause="madvise")
    return inspector.complete(Identified(record, hit))


def build(folder, compiler, *flags):
    (folder / "app.c").write_text(C_SOURCE)
    command = [need_program(compiler), "-g", *flags, "-o", folder / "app", folder / "app.c"]
    subprocess.run(command, check=True)
    return folder / "app"


@pytest.mark.parametrize("how", ["gcc -O2", "gcc -O0 -no-pie", "clang -O2"])
def test_the_stack_leads_through_libc_to_the_line(tmp_path, how):
    line = C_SOURCE[: C_SOURCE.index("THE CALL")].count("\n") + 1
    inspector, names = Inspector(), Symbols()
    with sleeps_of(build(tmp_path, *how.split())) as (child, found):
        causes = [completed(inspector, hit) for hit in found]
        child.kill()
        child.wait()
        # What was learned of the process serves after it has gone.
        assert [completed(inspector, hit).user_stack for hit in found] == [
            cause.user_stack for cause in causes
        ]
    sites = [str((names.culprit_site(cause) or (0, None))[1]) for cause in causes]
    sleeps = [
        cause
        for cause, site in zip(causes, sites, strict=True)
        if site.startswith("inner") and site.endswith(f"(app.c:{line})")
    ]
    assert len(sleeps) >= 3
    cause = sleeps[0]
    assert "/libc.so" in cause.user_files[0]
    columns = zip(cause.user_files, cause.user_offsets, cause.user_build_ids, strict=True)
    functions = [
        names.locate_in_file(path, offset - 1, build_id, None).function.partition(".")[0]
        for path, offset, build_id in columns
        if path.endswith("/app")
    ]
    assert functions == ["inner", "outer", "main", "_start"]


def pythons():
    """Ours, the system's, and any that KFD_TRACER_PYTHONS lists."""
    others = ["/usr/bin/python3", *os.environ.get("KFD_TRACER_PYTHONS", "").split(":")]
    return [sys.executable, *filter(os.path.isfile, others)]


@pytest.mark.parametrize("python", pythons())
def test_the_python_line_is_right_or_absent(tmp_path, python):
    script = tmp_path / "träin.py"
    script.write_text(PYTHON_SOURCE)
    unwinder, lines, names = Unwinder(), PythonLines(), Symbols()

    def is_asleep(frames):  # on a busy machine it is also switched out between the sleeps
        place = names.locate_in_file(frames[0].region.path, frames[0].offset, None, None)
        return re.search("sleep|select", place.function or "")

    with sleeps_of(python, "-S", script) as (child, found):
        stacks = list(filter(is_asleep, (unwinder.unwind(hit.pid, hit.user) for hit in found)))
        with_name = [lines.find(child.pid, frames, "sleep") for frames in stacks]
        without = [lines.find(child.pid, frames, "madvise") for frames in stacks]
    expected = {place[0]: (str(script), *place) for place in PYTHON_LINES}
    if None in with_name:  # some builds still hold a pointer to the sleep before that one
        expected["generator"] = None
    assert set(with_name) == set(expected.values())
    assert all(line in (right, None) for line, right in zip(without, with_name, strict=True))


def test_damaged_unwind_tables_give_a_rule_or_a_value_error(tmp_path):
    whole = build(tmp_path, "gcc", "-O2").read_bytes()
    path = Path(shutil.copy(tmp_path / "app", tmp_path / "damaged"))
    with open(path, "rb") as file:
        tables = ElfFile(file.fileno()).eh_frame_header
    chance = random.Random(1)
    outcomes = set()
    for _ in range(300):
        damaged = bytearray(whole)
        for _ in range(4):
            near = chance.choice([0, tables, tables])
            damaged[near + chance.randrange(300)] = chance.choice([0, 0xFF, chance.randrange(256)])
        path.write_bytes(damaged)
        with open(path, "rb") as file:
            for address in range(0x1040, 0x1240, 37):
                try:
                    elf = ElfFile(file.fileno())
                    elf.build_id(), elf.exports("main")
                    outcomes.add(type(eh_frame.find_rule(elf, address)))
                except ValueError:
                    outcomes.add(ValueError)
    assert outcomes == {eh_frame.Rule, type(None), ValueError}
