from typing import Any

from tracer.cli.plan import Plan

OPTIONS: list[Any] = []


def configure(plan: Plan, options: dict[str, Any]) -> None:
    pass
