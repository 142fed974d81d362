"""`nox` runs what CI does. `nox -l` lists the rest."""

import os
from pathlib import Path

import nox

ROOT = Path(__file__).resolve().parent
PROJECT = nox.project.load_toml(ROOT / "pyproject.toml")

nox.options.sessions = ["lint", "tests"]
nox.options.default_venv_backend = "venv"
nox.options.reuse_venv = "yes"


def install(session, *groups):
    """The package as a user gets it, in a folder from which the sources cannot be imported."""
    session.install(".[all]", *nox.project.dependency_groups(PROJECT, *groups))
    session.chdir(session.cache_dir)


@nox.session
def lint(session):
    """ruff on all code, and strict mypy on the package."""
    extras = [
        name for names in PROJECT["project"]["optional-dependencies"].values() for name in names
    ]
    needed = [name for name in extras if not name.startswith("kfd-tracer")]
    needed += PROJECT["project"]["dependencies"] + [*nox.project.dependency_groups(PROJECT, "lint")]
    session.install(*needed)
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("mypy")


@nox.session
def tests(session):
    """The tests, against the installed package. Arguments after -- go to pytest."""
    chosen = [str(ROOT / a) if a.startswith("tests") else a for a in session.posargs]
    if not any(argument.startswith(str(ROOT)) for argument in chosen):
        chosen.append(str(ROOT / "tests"))
    install(session, "test")
    workers = str(min(len(os.sched_getaffinity(0)), 4))
    session.run(
        "pytest", "-c", ROOT / "pyproject.toml", "-q", "-n", workers, "--dist", "worksteal", *chosen
    )


@nox.session
def bench(session):
    """Speed, loss and memory beside their baselines. Name areas after --."""
    install(session, "test")
    session.chdir(ROOT)
    session.run("python", "-m", "benchmarks", *session.posargs)


@nox.session
def fuzz(session):
    """The fuzzers, which need clang. After --: seconds for each, then any names."""
    session.install("atheris")
    install(session, "test")
    session.run("python", ROOT / "tests/fuzz/run.py", *session.posargs)


@nox.session
def hardware(session):
    """A short check on a real AMD GPU, with a result that you can send us."""
    install(session)
    session.run("python", ROOT / "tests/hardware/check.py", *session.posargs)
