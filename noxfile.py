"""`nox` runs what CI does. `nox -l` lists the heavier checks too."""

import os
import sys
from pathlib import Path

import nox

ROOT = Path(__file__).resolve().parent
PROJECT = nox.project.load_toml(ROOT / "pyproject.toml")
MOST_WORKERS = 4

nox.options.sessions = ["lint", "tests"]
nox.options.default_venv_backend = "venv"
nox.options.reuse_venv = "yes"


def install(session, *groups, also=()):
    """Install the package as a user gets it, and leave the folder that has the sources."""
    session.install(".[all]", *nox.project.dependency_groups(PROJECT, *groups), *also)
    session.chdir(session.cache_dir)


def requirements():
    """Return what the package and all of its extras depend on."""
    extras = PROJECT["project"]["optional-dependencies"]
    optional = [name for extra, names in extras.items() if extra != "all" for name in names]
    return [*PROJECT["project"]["dependencies"], *optional]


def run_pytest(session, *default_paths, env=None):
    """Run the tests that are named after --, or else those at `default_paths`."""
    arguments = list(session.posargs)
    if not any(argument.startswith("tests") for argument in arguments):
        arguments += default_paths
    arguments = [ROOT / word if word.startswith("tests") else word for word in arguments]
    workers = min(len(os.sched_getaffinity(0)), MOST_WORKERS)
    options = ["-c", ROOT / "pyproject.toml", "-q", "-n", str(workers), "--dist", "worksteal"]
    session.run("pytest", *options, *arguments, env=env)


@nox.session
def lint(session):
    """ruff on all code, and strict mypy on the package."""
    session.install(*requirements(), *nox.project.dependency_groups(PROJECT, "lint"))
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("mypy")
    # What a user's own program gets from our annotations.
    session.run("mypy", "tests/trace/typed_program.py")


@nox.session
def tests(session):
    """The tests, against the installed package. Arguments after -- go to pytest."""
    groups = ["test"]
    if "1" in (os.environ.get("KFD_TRACER_RIGS"), os.environ.get("KFD_TRACER_REQUIRE")):
        groups.append("rigs")
    install(session, *groups)
    run_pytest(session, "tests")


@nox.session
def lowest(session):
    """The tests that need no rig, with the oldest dependencies that pyproject.toml allows."""
    if sys.version_info[:2] != (3, 11):
        session.skip("the oldest dependencies are for the oldest Python, 3.11")
    install(session, "test", also=[name.replace(">=", "==", 1) for name in requirements()])
    run_pytest(session, "tests", env={"KFD_TRACER_RIGS": None, "KFD_TRACER_REQUIRE": None})


@nox.session
def frameworks(session):
    """llama.cpp and torchrun on the ROCm rig, and a real PyTorch trace. It installs gigabytes."""
    install(session, "test", "rigs", also=["gguf", os.environ.get("KFD_TRACER_TORCH", "torch")])
    env = {
        "KFD_TRACER_RIGS": "1",
        "KFD_TRACER_FRAMEWORKS": "1",
        "KFD_TRACER_TORCH_PYTHON": str(Path(session.bin, "python")),
    }
    run_pytest(session, "tests/runtime/frameworks", "tests/torch_trace/real_torch.py", env=env)


@nox.session
def scenarios(session):
    """Every stall of known cause and every remedy, in the VM rig. CI runs a sample of them."""
    install(session, "test")
    env = {"KFD_TRACER_RIGS": "1", "KFD_TRACER_SWEEP": "1"}
    run_pytest(session, "tests/causes/test_sweep.py", env=env)


@nox.session
def bench(session):
    """Speed, loss and memory beside their baselines. Name areas after --."""
    install(session, "test")
    session.chdir(ROOT)
    session.run("python", "-m", "benchmarks", *session.posargs)


@nox.session
def fuzz(session):
    """The fuzzers, which need clang. After --: seconds for each, then any names."""
    install(session, "test", also=["atheris"])
    session.run("python", ROOT / "tests/fuzz/run.py", *session.posargs)


@nox.session
def hardware(session):
    """A short check on a real AMD GPU, with a result that you can send us."""
    install(session)
    session.run("python", ROOT / "tests/hardware/check.py", *session.posargs)
