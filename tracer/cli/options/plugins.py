"""`--sink NAME`: sinks that other packages offer through an entry point."""

import inspect
from typing import TYPE_CHECKING, Any

import click

from tracer.cli.plan import Plan
from tracer.errors import OutputError, TracerError, UnavailableError

if TYPE_CHECKING:
    from importlib.metadata import EntryPoints

    from tracer.trace.channels import Batches

GROUP = "kfd_tracer.sinks"


def _installed() -> "EntryPoints":
    from importlib.metadata import entry_points

    return entry_points(group=GROUP)


def _complete(context: click.Context, parameter: click.Parameter, start: str) -> list[str]:
    return sorted(name for name in _installed().names if name.startswith(start))


OPTIONS: list[Any] = [
    click.option(
        "--sink",
        "plugin_sinks",
        metavar="NAME[=ARGUMENT]",
        multiple=True,
        shell_complete=_complete,
        help="Send the records to a sink from another package. May be repeated.",
    )
]


def configure(plan: Plan, options: dict[str, Any]) -> None:
    for text in options.get("plugin_sinks") or ():
        name, equals, argument = text.partition("=")
        plan.sinks.append(_Plugin(name, _make(name, [argument] if equals else [])))


def _cause(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def _load(name: str) -> Any:
    installed = _installed()
    points = {point.value: point for point in installed.select(name=name)}
    if not points:
        there = f"there is {', '.join(sorted(installed.names))}" if installed else "there are none"
        raise click.UsageError(
            f"no sink named {name!r} is installed ({there}): install its package beside kfd-tracer"
        )
    packages = sorted(point.dist.name if point.dist else value for value, point in points.items())
    if len(points) > 1:
        raise UnavailableError(
            f"the packages {' and '.join(packages)} each have a sink named {name}: uninstall one"
        )
    try:
        return points.popitem()[1].load()
    except Exception as error:
        raise UnavailableError(
            f"cannot load the sink {name} ({_cause(error)}): reinstall or update {packages[0]}"
        ) from error


def _is_async(function: object) -> bool:
    calls = function, type(function).__call__
    return any(map(inspect.iscoroutinefunction, calls))


def _make(name: str, arguments: list[str]) -> Any:
    """The entry point is the sink itself, or a function or class that makes one."""
    found = _load(name)
    if _is_async(found):
        if arguments:
            raise click.UsageError(f"the sink {name} takes no argument: write --sink {name}")
        return found
    sink = None
    if callable(found):
        try:
            inspect.signature(found).bind(*arguments)
        except TypeError:
            wanted = f"takes no argument: write --sink {name}"
            if not arguments:
                wanted = f"needs an argument: write --sink {name}=ARGUMENT"
            raise click.UsageError(f"the sink {name} {wanted}") from None
        except ValueError:
            pass  # written in C, and without a signature
        try:
            sink = found(*arguments)
        except TracerError:
            raise
        except ValueError as error:
            raise click.UsageError(f"--sink {name}: {error}") from error
        except Exception as error:
            raise _failure(name, error) from error
    if not callable(sink):
        raise UnavailableError(
            f"the entry point {name} gives no sink, which is an async function of one argument: "
            "tell its package's authors"
        )
    return sink


def _failure(name: str, error: Exception) -> OutputError:
    return OutputError(f"the sink {name} failed ({_cause(error)}): see its package's documentation")


class _Plugin:
    """Gives another package's failure one line, since a traceback would mean a bug of ours."""

    def __init__(self, name: str, sink: Any) -> None:
        self.__name__ = name
        self.spans = getattr(sink, "spans", True)
        self._sink = sink

    async def __call__(self, batches: "Batches", *, task_status: Any = None) -> None:
        try:
            if "task_status" in inspect.signature(self._sink).parameters:
                await self._sink(batches, task_status=task_status)
            else:
                task_status.started()
                await self._sink(batches)
        except TracerError:
            raise
        except Exception as error:
            raise _failure(self.__name__, error) from error
