"""Each way of installing, outside the checkout, and then the main job."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support import REQUIRED, ROOT, need, need_program
from support.logs import CAPTURES
from tracer.kfd import native

# CI sets this to the newest Python that it can get.
NEWEST = os.environ.get("KFD_TRACER_NEWEST_PYTHON")
PACKAGED = ["pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "LICENSE"]


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def test_the_c_parts_were_built():
    """The build hides their errors, since they are optional."""
    need(native.MODULE, "the C parts are not built")
    package = Path(native.MODULE.__file__).parent.parent
    assert list(package.glob("runtime/_shim*.so"))
    assert list(package.glob("recording/_native*.so"))


@pytest.fixture
def source(tmp_path):
    need(
        REQUIRED or os.environ.get("KFD_TRACER_RIGS") == "1",
        "set KFD_TRACER_RIGS=1 to try installs",
    )
    folder = tmp_path / "source"
    shutil.copytree(
        ROOT / "tracer", folder / "tracer", ignore=shutil.ignore_patterns("*.so", "*.pyc")
    )
    for name in PACKAGED:
        shutil.copy(ROOT / name, folder)
    return folder


def as_wheel(source):
    """From the sdist, as a release is built, and with this Python whichever installs it."""
    run(sys.executable, "-m", "build", source)
    return next(source.glob("dist/*-cp311-abi3-*.whl"))


def as_sdist(source):
    run(sys.executable, "-m", "build", "--sdist", source)
    return next(source.glob("dist/*.tar.gz"))


def as_git_url(source):
    git = [
        need_program("git"),
        "-C",
        source,
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@localhost",
    ]
    for step in ["init"], ["add", "."], ["commit", "-m", "test"]:
        run(*git, *step)
    return f"git+file://{source}"


@pytest.mark.parametrize(
    ("package", "newest", "compiler", "has_c"),
    [
        (as_wheel, True, False, True),
        (as_sdist, False, False, False),
        (as_git_url, True, True, True),
    ],
    ids=["wheel-newest-no-compiler", "sdist-no-compiler", "git-newest"],
)
def test_installing(source, tmp_path, package, newest, compiler, has_c):
    need(NEWEST or not newest, "KFD_TRACER_NEWEST_PYTHON is not set")
    env = {name: value for name, value in os.environ.items() if name != "KFD_TRACER_STRICT_BUILD"}
    env |= {} if compiler else {"CC": "/nonexistent/cc"}
    run(NEWEST if newest else sys.executable, "-m", "venv", tmp_path / "env")
    install = [tmp_path / "env/bin/pip", "install", "--no-compile"]
    run(*install, package(source), env=env)
    shutil.rmtree(source)

    def kfd_tracer(*arguments):
        return run(tmp_path / "env/bin/kfd-tracer", *arguments, cwd=tmp_path)

    assert kfd_tracer("record", "--", "echo", "ran").stdout == "ran\n"
    replay = kfd_tracer("record", "--from", CAPTURES / "linux-6.12.raw", "-o", "log.msgpack.zst")
    assert ("the C part is not built" in replay.stderr) != has_c
    report = json.loads(kfd_tracer("report", "log.msgpack.zst", "--json").stdout)
    assert (report["complete"], sum(each["faults"] for each in report["processes"])) == (True, 2)
    assert "</html>" in kfd_tracer("report", "trace.msgpack", "--html", "-").stdout
    assert list(tmp_path.glob("env/lib/*/site-packages/tracer/py.typed"))
