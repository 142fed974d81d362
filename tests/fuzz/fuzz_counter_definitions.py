"""ROCm's files of counter names give names, or a reason why not."""

import tempfile
from pathlib import Path

from support.counter_definitions import LAYOUTS
from tracer.runtime.definitions import OVERRIDE, read_definitions


def check(data: bytes) -> None:
    for name in "counter_defs.yaml", "basic_counters.xml":
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, name).write_bytes(data)
            found = read_definitions(["gfx90a"], [], {OVERRIDE: folder})["gfx90a"]
        assert not (found.problem and found.events)
        assert all(0 <= number < 2**32 for _, number in found.events.values())


def seeds() -> list[bytes]:
    return [text.encode() for _, text in LAYOUTS.values()]
