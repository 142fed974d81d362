"""Drives tests/rigs/kfd-standin. The benchmarks use this too, so it needs no pytest."""

import fcntl
import os
import struct
import subprocess
import termios
import time
from pathlib import Path

SOURCE = Path(__file__).resolve().parent.parent / "rigs" / "kfd-standin" / "preload.c"
FIRST_GPU = 40001


def build(folder):
    library = Path(folder) / "preload.so"
    flags = ["-O2", "-Wall", "-Wextra", "-Werror", "-D_GNU_SOURCE", "-shared", "-fPIC"]
    subprocess.run(["gcc", *flags, "-o", library, SOURCE, "-ldl"], check=True)
    return library


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)
    return result


class StandIn:
    """Start the tracer with `env`, then `wait_for_reader` and `emit`."""

    def __init__(self, folder, library, *, gpus=2, queue_bytes=8192, minor=None):
        self.folder = Path(folder)
        self.queue_bytes = queue_bytes
        self.gpu_ids = list(range(FIRST_GPU, FIRST_GPU + gpus))
        self.env = os.environ | {"LD_PRELOAD": str(library), "KFD_STANDIN": str(folder)}
        self.accepted = self.dropped = 0
        (self.folder / "events").mkdir(parents=True)
        (self.folder / "version").write_text(str(minor or (23 if queue_bytes > 1024 else 17)))
        for node, gpu_id in enumerate([0, *self.gpu_ids]):
            path = self.folder / "sysfs/topology/nodes" / str(node)
            path.mkdir(parents=True)
            (path / "gpu_id").write_text(f"{gpu_id}\n")
            (path / "name").write_text("standin\n")
            (path / "properties").write_text(f"gfx_target_version 90010\nlocation_id {node << 8}\n")

    def masks(self):
        """Each descriptor's pipe, with its mask."""
        found = {path: path.read_bytes() for path in self.folder.glob("events/*.mask")}
        return {path.with_suffix(""): struct.unpack("Q", m)[0] for path, m in found.items() if m}

    def wait_for_reader(self, fds_per_gpu=8):
        wait_until(lambda: len(self.masks()) >= fds_per_gpu * len(self.gpu_ids))
        self._masks = self.masks()

    def emit(self, line, gpu=0):
        """Queue one line as the driver does: where it is wanted, and only if it fits."""
        line = line if isinstance(line, bytes) else line.encode()
        bit = 1 << int(line.split()[0], 16) - 1
        for path, mask in self._masks.items():
            if mask & bit and path.name.startswith(f"{self.gpu_ids[gpu]}-"):
                with open(path, "r+b", 0) as pipe:
                    (held,) = struct.unpack("i", fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)))
                    fits = held + len(line) + 1 <= self.queue_bytes
                    if fits:
                        pipe.write(line + b"\n")
                self.accepted += fits
                self.dropped += not fits
