"""The parsers of the kernel log and of cgroup paths, whose text others can choose."""

from tracer.host.kernel_log import LogDecoder
from tracer.host.processes import parse_cgroup
from tracer.records.batch import Batch
from tracer.text import decode


def check(data: bytes) -> None:
    lines = LogDecoder(10**9, 0).decode(data.split(b"\0"), 2 * 10**9)
    assert list(Batch(lines)) == lines
    for line in lines:
        line.text.encode()
        assert 0 <= line.time_ns <= 2 * 10**9
    for part in parse_cgroup(decode(data)):
        assert part is None or part.encode()


def seeds() -> list[bytes]:
    return [
        b"3,7,5000000,-;amdgpu: caf\\xc3\\xa9\n DEVICE=pci\n\x006,8,5000001,c;kfd kfd: added\n",
        b"4:memory:/slurm/uid_7/job_9/step_0\n0::/docker-" + b"c" * 64 + b".scope\n",
        b"0::/lxc.payload.web/init.scope\n",
    ]
