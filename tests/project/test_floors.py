"""Imports run downwards only. docs/architecture.md has the floors."""

import ast
import subprocess
import sys

from support import ROOT

FLOORS = [
    "records errors text clock lazy version files redaction",
    "kfd perf host runtime logs marks",
    "recording trace fleet",
    "analysis",
    "views export doctor",
    "sources sinks",
    "opening aio sync testing __init__",
    "cli __main__",
]
FLOOR = {name: floor for floor, names in enumerate(FLOORS) for name in names.split()}
WITHOUT_TRIO = {*FLOORS[0].split(), *FLOORS[1].split(), "recording", "analysis", "export"}


def imports():
    for path in (ROOT / "tracer").rglob("*.py"):
        part = path.relative_to(ROOT / "tracer").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((path, part, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{path} has a relative import"
                yield from ((path, part, f"{node.module}.{alias.name}") for alias in node.names)


def test_imports_run_downwards():
    ours = [(path, part, name) for path, part, name in imports() if name.startswith("tracer.")]
    assert len(ours) > 500
    upwards = [
        (str(path), name)
        for path, part, name in ours
        if FLOOR.get(name.split(".")[1], FLOOR["__init__"]) > FLOOR[part]
    ]
    # A report shows itself as its page in Jupyter, and imports that view only when asked to.
    assert [name for path, name in upwards if not path.endswith("report/results.py")] == []
    assert len(upwards) <= 1


def test_the_lower_floors_import_no_trio():
    users = {part for _, part, name in imports() if name.split(".")[0] == "trio"}
    assert "trace" in users
    assert users.isdisjoint(WITHOUT_TRIO)


def imported_by(*arguments, cwd):
    code = (
        "import atexit, sys, tracer.cli\n"
        "atexit.register(lambda: print(*sys.modules, file=sys.stderr))\n"
        "tracer.cli.main()"
    )
    done = subprocess.run([sys.executable, "-c", code, *arguments], cwd=cwd, capture_output=True)
    assert done.returncode == 0, done.stderr
    return set(done.stderr.decode().splitlines()[-1].split())


def test_help_and_recording_import_nothing_heavy(tmp_path):
    assert {"trio", "attr", "numpy", "rich"} & imported_by("--help", cwd=tmp_path) == set()
    recording = imported_by("record", "--quiet", "--", "true", cwd=tmp_path)
    assert {"trio", "numpy", "rich", "asyncio"} & recording == {"trio"}
