"""What the tests share. `from support import ...` works in every test."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).resolve().parent.parent
ROOT = TESTS.parent
RIGS = TESTS / "rigs"
KFD_TRACER = str(Path(sys.executable).with_name("kfd-tracer"))
# With this set, as it is in CI, a missing rig, privilege or server fails the test.
REQUIRED = os.environ.get("KFD_TRACER_REQUIRE") == "1"


def need(condition, reason):
    """Skip with the reason on a user's machine; fail in CI."""
    if not condition:
        (pytest.fail if REQUIRED else pytest.skip)(reason)


def need_program(name):
    path = shutil.which(name) or shutil.which(name, path="/usr/sbin")
    need(path, f"{name} is not installed")
    return path


def need_root():
    need(os.geteuid() == 0, "needs root")


def need_rig(name):
    """A rig installs gigabytes when first used, so a user has to ask for that."""
    need(
        REQUIRED or os.environ.get("KFD_TRACER_RIGS") == "1",
        f"set KFD_TRACER_RIGS=1 to install and run the {name} rig",
    )
    return RIGS / name


def shared_data(name):
    """Other people's test data, which is not ours to commit."""
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"{name} is not in ../shared/data")
    return path


def cli(*arguments, status=0, **options):
    """Run the installed command, check its exit status, and return the finished process."""
    options = {"capture_output": True, "text": True, "timeout": 120} | options
    if "input" not in options:
        options.setdefault("stdin", subprocess.DEVNULL)
    done = subprocess.run([KFD_TRACER, *map(str, arguments)], **options)
    assert "Traceback" not in str(done.stderr), done.stderr
    assert done.returncode == status, done.stderr
    return done


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def open_fds():
    return sorted(os.listdir("/proc/self/fd"))


def in_vm(*command, share, kernel="6.12", user="root", timeout=400):
    """Run a command in the VM rig, in the folder `share`, whose changes reach us."""
    rig = need_rig("kfd-vm") / "kfd-vm"
    share.chmod(0o777)
    options = ["--kernel", kernel, "--user", user, "--share", share, "--timeout", timeout]
    done = subprocess.run(
        [sys.executable, *map(str, [rig, *options, "--", *command])],
        cwd=share,
        capture_output=True,
        text=True,
        errors="replace",
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done
