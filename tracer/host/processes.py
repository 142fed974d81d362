"""What /proc says about one process: who it is, which job it belongs to, and its mappings."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from tracer import records
from tracer.clock import now_ns
from tracer.host import procfs
from tracer.host.lineage import is_descendant
from tracer.text import decode

KEPT_PREFIXES = ("HSA_", "HIP_", "ROCR_", "GPU_")
MAX_VARIABLES = 256
MAX_TEXT = 4096
_MAX_FDS_SEARCHED = 4096

# In order of preference: under srun, torchrun's ranks are the ones that the job's logs show.
_RANKS = ("RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "SLURM_PROCID")
_JOBS = ("SLURM_JOB_ID", "SLURM_JOBID")
# The variables that say which job a process belongs to, and which rank it is.
JOB_VARIABLES = (*_RANKS, *_JOBS)
_SECRET = re.compile(r"(?:^|_)(?:TOKEN|SECRET|PASSWORD|KEY|CREDENTIALS)(?:_|$)")
_CONTAINER = re.compile(
    r"(?<![0-9a-f])([0-9a-f]{12})[0-9a-f]{52}(?![0-9a-f])|lxc\.payload\.([^/]+)"
)
_SLURM_JOB = re.compile(r"slurm[^\n]*/job_(\d+)")


class Identity(NamedTuple):
    """Who holds a pid. Two holders of the same pid differ in `start_ns`."""

    name: str
    start_ns: int
    alive: bool


def identify(pid: int) -> Identity | None:
    """Return who holds a pid, or None if no user process does. Other failures raise OSError."""
    stat = procfs.read_stat(pid)
    if stat is None or stat.is_kernel_thread:
        return None
    return Identity(stat.name, stat.start_ns, stat.is_alive)


def is_absent(pid: int) -> bool:
    """Whether no process has this pid, not even one that /proc hides from us."""
    try:
        os.kill(pid, 0)
    except (OSError, OverflowError) as error:
        return isinstance(error, ProcessLookupError)
    return False


def _status_number(pid: int, key: bytes) -> int | None:
    """The last number on a line of the status file, in which the name's newlines are escaped."""
    found = re.search(rb"\n%s:[^\n]*\t(\d+)\n" % key, procfs.read(f"/proc/{pid}/status") or b"")
    return int(found[1]) if found else None


def process_of(tid: int) -> int | None:
    """Return the pid of a thread's process, or None if it is gone."""
    return _status_number(tid, b"Tgid")


def namespace_pid(pid: int) -> int | None:
    """Return the number that the process itself gets from getpid."""
    return _status_number(pid, b"NSpid")


def has_gpu_open(pid: int) -> bool:
    """Whether a process holds a descriptor of /dev/kfd. Another user's never seems to."""
    folder = f"/proc/{pid}/fd"
    for fd in procfs.listing(folder)[:_MAX_FDS_SEARCHED]:
        with contextlib.suppress(OSError):  # it has just been closed
            if os.readlink(f"{folder}/{fd}") == "/dev/kfd":
                return True
    return False


def gpu_descendants(root: int) -> list[int]:
    """List the processes below `root` that have opened /dev/kfd, by searching all of /proc."""
    return [
        pid
        for pid in procfs.pids()
        if pid != root and is_descendant(pid, root) and _has_opened_gpu(pid)
    ]


def _has_opened_gpu(pid: int) -> bool:
    try:
        stat = procfs.read_stat(pid)
    except OSError:
        return False
    if stat is None or not has_gpu_open(pid):
        return False
    # A fork of a GPU process, such as a data loader, inherits the descriptor but cannot use it.
    return not (stat.is_bare_fork and has_gpu_open(stat.parent))


def read_environment(pid: int) -> dict[str, str] | None:
    """Return the variables that `describe` uses, or None if the environment cannot be read.

    It cannot during an exec, after an exit, for another user, or once setproctitle has written
    over it. This blocks for as long as the process's address space is locked.
    """
    raw = procfs.read(f"/proc/{pid}/environ") or b""
    entries = [entry.partition(b"=") for entry in raw.split(b"\0")]
    pairs = [(decode(name), value) for name, equals, value in entries if equals]
    if not pairs:
        return None
    return {
        name: decode(value[:MAX_TEXT])
        for name, value in pairs
        if name.startswith(KEPT_PREFIXES) or name in JOB_VARIABLES
    }


class Placement(NamedTuple):
    """Where a process runs: its cgroup's path, its container's short id, and its Slurm job."""

    cgroup: str | None
    container: str | None
    job: str | None


def parse_cgroup(text: str) -> Placement:
    """Parse the contents of /proc/PID/cgroup."""
    rows = [line.split(":", 2) for line in text.split("\n")]
    paths = {row[1]: row[2][:MAX_TEXT] for row in rows if len(row) == 3}  # by controller
    # A machine with both hierarchies often leaves every process at the top of the unified one.
    choices = [paths.get(""), paths.get("memory"), *paths.values()]
    cgroup = next((path for path in choices if path and path != "/"), None)
    if cgroup is None and paths:
        cgroup = "/"
    containers = _CONTAINER.findall(cgroup or "") or _CONTAINER.findall(text)
    # With nested containers, the innermost is last. Only one of the pattern's two groups matches.
    container = "".join(containers[-1]) if containers else None
    job = _SLURM_JOB.search(text)
    return Placement(cgroup, container, job[1] if job else None)


def rank_in(variables: Mapping[str, str]) -> int | None:
    """Return the rank that torchrun, MPI or Slurm gave the process with this environment."""
    for name in _RANKS:
        if re.fullmatch(r"[0-9]{1,9}", variables.get(name, "")):
            return int(variables[name])
    return None


def job_in(variables: Mapping[str, str]) -> str | None:
    """Return the id of the Slurm job of the process with this environment."""
    for name in _JOBS:
        if variables.get(name):
            return _valid(variables[name])
    return None


def describe(pid: int, identity: Identity, variables: Mapping[str, str] | None) -> records.Process:
    """Build a process's record. It keeps the GPU runtime's own variables, the job and the rank."""
    placement = parse_cgroup(decode(procfs.read(f"/proc/{pid}/cgroup") or b""))
    given = variables or {}
    kept = sorted(
        (_valid(name), _valid(value))
        for name, value in given.items()
        if name.startswith(KEPT_PREFIXES) and not _SECRET.search(name)
    )
    return records.Process(
        time_ns=now_ns(),
        pid=pid,
        name=identity.name,
        namespace_pid=namespace_pid(pid),
        cgroup=placement.cgroup,
        container=placement.container,
        job=job_in(given) or placement.job,
        rank=rank_in(given),
        environment=None if variables is None else dict(kept[:MAX_VARIABLES]),
        start_ns=identity.start_ns,
    )


def _valid(text: str) -> str:
    return decode(text[:MAX_TEXT].encode("utf-8", "surrogateescape"))


def mapping_lines(pid: int) -> Iterator[bytes]:
    """Yield the lines of /proc/PID/maps. It raises OSError, and blocks like `read_environment`."""
    rest = b""
    # A page at a time, so that neither the process's lock nor our interpreter's is held for long.
    for chunk in procfs.chunks(f"/proc/{pid}/maps", procfs.PAGE):
        *lines, rest = (rest + chunk).split(b"\n")
        yield from lines


def parse_mapping(line: bytes, pid: int, time_ns: int) -> records.Mapping:
    """Parse a line of /proc/PID/maps. A malformed one raises ValueError."""
    span, permissions, offset, _device, _inode, *path = line.split(None, 5)
    start, end = (int(address, 16) for address in span.split(b"-"))
    return records.Mapping(
        time_ns=time_ns,
        pid=pid,
        address=start,
        size_bytes=end - start,
        offset_bytes=int(offset, 16),
        permissions=decode(permissions),
        path=decode(path[0]) if path else None,
    )
