"""`--fail-if`: limits on a report's figures that decide the exit status."""

from typing import TYPE_CHECKING, ClassVar

import attrs

from tracer.cli import values
from tracer.cli.declare import option

if TYPE_CHECKING:
    from tracer.analysis.report.figures import Condition


def _parse(text: str) -> "Condition":
    from tracer.analysis.report.figures import parse_condition

    return parse_condition(text)


@attrs.frozen(kw_only=True)
class GuardOptions:
    HEADING: ClassVar[str] = "Checks for a script or CI"

    conditions: "tuple[Condition, ...]" = option(
        "--fail-if",
        metavar="CONDITION",
        multiple=True,
        type=values.Parsed("condition", _parse),
        help="Exit with 3 if this is true of the trace: 'stalled>100ms', 'stalled>5%', "
        "'faults>1000', 'migrated>2GiB', 'findings>0' and so on. May be repeated.",
    )
