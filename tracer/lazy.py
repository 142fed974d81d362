"""Public names that are imported when first used, so that `--help` and `tracer.read` stay light."""

import importlib
import sys
from collections.abc import Callable
from typing import Any


def exports(package: str, homes: dict[str, str]) -> Callable[[str], Any]:
    """Return the `__getattr__` of a package whose public names are imported on demand.

    `homes` gives, for each name, the module that defines it or, for a submodule, that module
    itself. `dir()`, tab completion and `help()` will list the package's `__all__`.
    """

    def import_name(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        value = importlib.import_module(homes[name])
        if homes[name] != f"{package}.{name}":
            value = getattr(value, name)
        setattr(sys.modules[package], name, value)
        return value

    list_public_names(package)
    return import_name


def list_public_names(module_name: str) -> None:
    """Make `dir()` of a module show its `__all__`, and not whatever it happens to import."""
    namespace = vars(sys.modules[module_name])

    def public_names() -> list[str]:
        special = [name for name in namespace if name.startswith("__")]
        return [*namespace["__all__"], *special]

    namespace["__dir__"] = public_names
