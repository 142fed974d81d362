"""Running jobs on the ROCm rig, and comparing what we recorded with what its GPU did."""

import contextlib
import functools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import tracer
from support import KFD_TRACER, TESTS, cli, json_lines, need, need_program, need_rig
from tracer import records
from tracer.runtime import buffer

# Debian's two suites have whichever ROCm they have, so tests must not depend on its number.
NEWEST = "experimental"
HIP_VERSIONS = ["6.3.3", "sid", NEWEST]
VERSIONS = ["5.2.3", "6.0.2", "6.1.0", *HIP_VERSIONS]
GPU = 4660
PROGRAMS = TESTS / "runtime" / "programs"


def need_shim():
    need(buffer.SHIM.exists(), "the shim was not built")


@functools.cache
def rig_variables(version="6.3.3", counters=False, options=()):
    script = need_rig("rocm-rig") / "rocm-rig"
    command = [sys.executable, script, "--rocm", version, "--env", *options]
    command += ["--counters"] * counters
    lines = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return dict(line.split("=", 1) for line in lines.splitlines())


@functools.cache
def _build_folder():
    return tempfile.TemporaryDirectory(prefix="kfd-tracer-programs-")


@functools.cache
def program(name, *flags, version="6.3.3", called=None):
    """One of tests/runtime/programs, compiled against the rig's ROCm and this `version` of HIP."""
    prefix = rig_variables()["ROCM_RIG_PREFIX"]
    built = Path(tempfile.mkdtemp(dir=_build_folder().name)) / (called or name)
    hip = f"{rig_variables(version)['ROCM_RIG_PREFIX']}/lib/libamdhip64.so"
    libraries = [f"-L{prefix}/lib", "-Wl,--allow-shlib-undefined,--as-needed"]
    libraries += [f"-Wl,-rpath-link,{prefix}/lib", hip, "-lhsa-runtime64", "-pthread"]
    strict = ["-O1", "-Wall", "-Wextra", "-Wno-unused-parameter", "-Werror"]
    source = [PROGRAMS / f"{name}.c", "-isystem", f"{prefix}/include"]
    subprocess.run(["gcc", *strict, *flags, *source, "-o", built, *libraries], check=True)
    return built


def hsa_job(*steps):
    return [program("hsa_job"), *steps]


def python_job(name, *arguments):
    return [sys.executable, PROGRAMS / f"{name}.py", *arguments]


def plain_names(symbols):
    """Each kernel's symbol as binutils demangles it."""
    mangled = "".join(f"{symbol.removesuffix('.kd')}\n" for symbol in symbols)
    command = [need_program("c++filt")]
    plain = subprocess.run(
        command, input=mangled, capture_output=True, text=True, check=True
    ).stdout
    return dict(zip(symbols, plain.splitlines(), strict=True))


def unprivileged():
    """The words to put before a command, so that the driver gives it only its own events."""
    if os.geteuid():
        return []
    return [need_program("setpriv"), "--bounding-set=-sys_admin", "--inh-caps=-sys_admin"]


class Rig:
    """The rig with a folder for its log, its event stream and our recording."""

    def __init__(self, folder, version="6.3.3", *, counters=False, options=(), **variables):
        need_shim()
        self.version = version
        self.folder, self.recording = folder, folder / "trace.msgpack"
        self.env = os.environ | rig_variables(version, counters, options)
        self.env |= {"ROCM_RIG_LOG": str(folder / "log"), "ROCM_RIG_EVENTS": str(folder / "events")}
        self.env |= {name: str(value) for name, value in variables.items()}

    def _arguments(self, command, options):
        own = ["--quiet", "--no-counters", "--force", "-o", self.recording]
        return ["record", *own, *options, "--", *command]

    def record(self, command, options=("--runtime",), **run_options):
        """Record to the end, and return the finished tracer."""
        return cli(*self._arguments(command, options), env=self.env, **run_options)

    @contextlib.contextmanager
    def running(self, command, options=("--runtime",), *, before=(), traced=True):
        """The tracer, or the bare command, in the background, with pipes for all three streams."""
        words = [*before, KFD_TRACER, *self._arguments(command, options)] if traced else command
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        with subprocess.Popen(list(map(str, words)), env=self.env, text=True, **pipes) as process:
            try:
                yield process
            finally:
                process.kill()

    def read(self, kind):
        with tracer.read(self.recording) as recording:
            return list(recording.records(kind))

    def notices(self):
        """What the user was told, apart from what a new upload to Debian may bring."""
        texts = [
            n.text for n in self.read(records.Notice) if n.topic in ("runtime", "gpu_counters")
        ]
        if self.version in ("sid", NEWEST):
            return [t for t in texts if "newer than any" not in t and "to be measured" not in t]
        return texts

    def log(self, *kinds):
        lines = json_lines((self.folder / "log").read_text())
        return sorted((x for x in lines if x["kind"] in kinds), key=lambda x: x["begin_ns"])

    def check_kernels(self):
        """The recorded kernels are those that the GPU ran, to within 1 µs. Returns them."""
        kernels = [k for k in self.read(records.Kernel) if k.outcome == "complete"]
        truth = self.log("kernel", "hip_blit")
        assert len(kernels) == len(truth) > 0

        names = plain_names({line["symbol"] for line in truth})

        def name(line):
            return names[line["symbol"]]

        ours = sorted((k.pid, k.name, list(k.grid), k.time_ns, k.duration_ns) for k in kernels)
        theirs = sorted((x["pid"], name(x), x["grid"], x["begin_ns"], x["end_ns"]) for x in truth)
        for (*what, begin_ns, duration_ns), (*expected, true_begin_ns, true_end_ns) in zip(
            ours, theirs, strict=True
        ):
            assert what == expected
            assert abs(begin_ns - true_begin_ns) <= 1000
            assert abs(begin_ns + duration_ns - true_end_ns) <= 1000
        for kernel in kernels:
            assert kernel.gpu_id == GPU
            assert kernel.dispatch_ns <= kernel.time_ns + 1000
            assert kernel.time_ns + kernel.duration_ns <= kernel.complete_ns + 1000
        assert len({(k.pid, k.dispatch_id) for k in kernels}) == len(kernels)
        assert not [lost for lost in self.read(records.Lost) if lost.where != "driver"]
        return kernels

    def calls_behind(self, activities):
        """The HIP call that each kernel or copy came from."""
        calls = self.read(records.ApiCall)
        by_id = {(call.pid, call.correlation_id): call for call in calls}
        assert len(by_id) == len(calls)
        found = [by_id[activity.pid, activity.correlation_id] for activity in activities]
        for call, activity in zip(found, activities, strict=True):
            assert call.tid == activity.tid
            if isinstance(activity, records.Kernel):
                assert call.time_ns <= activity.dispatch_ns <= call.time_ns + call.duration_ns
        return found


def wait_for_pause(process):
    """Read the job's output until it pauses. Returns its pid."""
    for line in process.stdout:
        if line.startswith("paused"):
            return int(line.split()[1])
    raise AssertionError(f"the job ended without pausing: {process.stderr.read()}")


def resume(process):
    process.stdin.write("\n")
    process.stdin.flush()


def wait_for_line(process, text):
    """Read stderr until a line has this text."""
    assert any(text in line for line in process.stderr), f"nobody said {text!r}"
