"""Sinks that other packages offer through the entry point group `kfd_tracer.sinks`.

An entry point is either the sink itself, which is an async function, or a function or class that
makes one from an optional argument. Whatever goes wrong in the other package's code is turned into
one of our errors, because a traceback would mean a bug of ours.
"""

import inspect
from importlib.metadata import EntryPoints, entry_points
from typing import TYPE_CHECKING, Any

from tracer.errors import OutputError, TracerError, UnavailableError

if TYPE_CHECKING:
    from tracer.trace.channels import Batches

ENTRY_POINT_GROUP = "kfd_tracer.sinks"


def installed() -> EntryPoints:
    """Return the entry points of the sinks that are installed."""
    return entry_points(group=ENTRY_POINT_GROUP)


class PluginSink:
    """The installed sink called `name`, made with `argument` if there is one.

    Raises ValueError if there is no such sink or the argument does not suit it, and
    UnavailableError if its package is broken.
    """

    def __init__(self, name: str, argument: str | None = None) -> None:
        self.__name__ = name
        self._sink = _make(name, argument)
        self.spans = getattr(self._sink, "spans", True)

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


def _load(name: str) -> Any:
    available = installed()
    # A package that is on the path twice offers the same entry point twice.
    points = {point.value: point for point in available.select(name=name)}
    if not points:
        others = "there are none"
        if available:
            others = f"there is {', '.join(sorted(available.names))}"
        raise ValueError(
            f"no sink named {name!r} is installed ({others}): install its package beside kfd-tracer"
        )
    packages = sorted(point.dist.name if point.dist else value for value, point in points.items())
    if len(points) > 1:
        raise UnavailableError(
            f"the packages {' and '.join(packages)} each have a sink named {name}",
            remedy="uninstall one",
        )
    (point,) = points.values()
    try:
        return point.load()
    except Exception as error:
        raise UnavailableError(
            f"cannot load the sink {name} ({_describe(error)})",
            remedy=f"reinstall or update {packages[0]}",
        ) from error


def _make(name: str, argument: str | None) -> Any:
    offered = _load(name)
    if inspect.iscoroutinefunction(offered) or inspect.iscoroutinefunction(type(offered).__call__):
        if argument is not None:
            raise _wrong_arguments(name, argument)
        return offered

    sink = None
    if callable(offered):
        sink = _call_factory(offered, name, argument)
    if not callable(sink):
        raise UnavailableError(
            f"the entry point {name} gives no sink, which is an async function of one argument",
            remedy="tell its package's authors",
        )
    return sink


def _call_factory(factory: Any, name: str, argument: str | None) -> Any:
    arguments = [] if argument is None else [argument]
    try:
        inspect.signature(factory).bind(*arguments)
    except TypeError:
        raise _wrong_arguments(name, argument) from None
    except ValueError:
        pass  # It is written in C, and has no signature to check.
    try:
        return factory(*arguments)
    except TracerError:
        raise
    except ValueError as error:
        raise ValueError(f"--sink {name}: {error}") from error
    except Exception as error:
        raise _failure(name, error) from error


def _wrong_arguments(name: str, argument: str | None) -> ValueError:
    if argument is None:
        return ValueError(f"the sink {name} needs an argument: write --sink {name}=ARGUMENT")
    return ValueError(f"the sink {name} takes no argument: write --sink {name}")


def _failure(name: str, error: Exception) -> OutputError:
    return OutputError(
        f"the sink {name} failed ({_describe(error)})", remedy="see its package's documentation"
    )


def _describe(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return f"{type(error).__name__}: {error}".removesuffix(": ")
