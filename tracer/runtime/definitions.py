"""Counter names, from the definitions that come with the user's ROCm.

An id means different things on different chips, so a name is known only if the file gives it for
that very architecture. ROCm has had three layouts: two in YAML, and before them one that only
looks like XML.
"""

import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tracer.errors import remedy

MAX_FILE_BYTES = 16 << 20
# The variable is the one that ROCm's own profilers read.
OVERRIDE = "ROCPROFILER_METRICS_PATH"
_NAMES = ("counter_defs.yaml", "config.yaml", "basic_counters.xml", "gfx_metrics.xml")
_FOLDERS = (
    "share/rocprofiler-sdk",
    "libexec/rocprofiler/counters",
    "lib/rocprofiler",
    "rocprofiler/lib",
)
_MAX_DEPTH = 32
_UTF16_MARKS = (b"\xff\xfe", b"\xfe\xff")
_TAG = re.compile(r'<(/?\w++)((?:"[^"\n]*"|[^<>"])*+)>')
_ATTRIBUTE = re.compile(r'\b(\w++)=(?:"([^"]*)"|(\S+))')


class Definitions(NamedTuple):
    """The counters of one architecture, from the file at `path`.

    `events` has each counter's block and id, and `formulas` those that are derived from others.
    """

    path: Path | None
    events: dict[str, tuple[str, int]]
    formulas: dict[str, str]
    problem: str | None = None  # why there are none, if a file could not be read


_Row = tuple[str, str, Mapping[str, Any]]  # an architecture, a name, and what it is there


def _yaml_rows(text: str) -> Iterator[_Row]:
    import yaml

    # libyaml recurses on the C stack, and no real file nests more than a few levels.
    loader, depth = getattr(yaml, "CSafeLoader", yaml.SafeLoader), 0
    try:
        for event in yaml.parse(text, loader):
            if isinstance(event, yaml.CollectionStartEvent):
                depth += 1
            elif isinstance(event, yaml.CollectionEndEvent):
                depth -= 1
            if depth > _MAX_DEPTH:
                raise ValueError("it is nested too deeply")
        document = yaml.load(text, loader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        raise ValueError("it is not YAML" + (f" at line {mark.line + 1}" if mark else "")) from None
    if "rocprofiler-sdk" in document:
        for counter in document["rocprofiler-sdk"].get("counters", ()):
            for definition in counter.get("definitions", ()):
                for architecture in definition["architectures"]:
                    yield architecture, str(counter["name"]), definition
    else:
        for name, counter in document.items():
            if isinstance(counter, dict):
                for architectures, definition in counter.get("architectures", {}).items():
                    for architecture in architectures.split("/"):
                        yield architecture, str(name), definition


def _lineage(section: str, bases: Mapping[str, str]) -> list[str]:
    """Return a section, the one that it is based on, and so on. A loop ends it."""
    found: dict[str, None] = {}
    while section not in found:
        found[section] = None
        section = bases.get(section, section)
    return list(found)


def _xml_rows(text: str, wanted: Collection[str]) -> Iterator[_Row]:
    sections: dict[str, list[dict[str, str]]] = {}
    bases: dict[str, str] = {}
    section: list[dict[str, str]] = []
    for tag, rest in _TAG.findall(re.sub(r"(?m)^[ \t]*#.*", "", text)):
        attributes = {key: quoted or bare for key, quoted, bare in _ATTRIBUTE.findall(rest)}
        if tag == "metric":
            section.append(attributes)
        elif tag == "/metric":
            continue
        elif tag.startswith("/"):
            section = []  # metrics outside any section belong to no architecture
        else:
            section = sections.setdefault(tag, [])
            bases.setdefault(tag, attributes.get("base", tag))
    if not any(sections.values()):
        raise ValueError("it defines no counter")
    for architecture in wanted:
        for ancestor in reversed(_lineage(architecture, bases)):
            for metric in sections.get(ancestor, ()):
                yield architecture, metric["name"], metric


def _text_of(path: Path) -> str:
    with path.open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise ValueError("it is over 16 MiB")
    encoding = "utf-16" if data.startswith(_UTF16_MARKS) else "utf-8-sig"
    return "\n".join(data.decode(encoding, "replace").splitlines())


def _define(definitions: Definitions, name: str, facts: Mapping[str, Any]) -> None:
    if "block" in facts and "event" in facts:
        block, number = facts["block"], facts["event"]
        has_right_types = isinstance(block, str) and isinstance(number, int | str)
        if not has_right_types or not re.fullmatch("[0-9]{1,9}", str(number)):
            raise ValueError(f"{name[:100]} has no valid id")
        definitions.events[name] = block, int(number)
        return
    formula = facts.get("expression") or facts.get("expr")
    if formula:
        definitions.formulas[name] = formula if isinstance(formula, str) else "?"


def _read(path: Path, wanted: Collection[str]) -> dict[str, Definitions]:
    found = {architecture: Definitions(path, {}, {}) for architecture in wanted}
    try:
        text = _text_of(path)
        rows = _xml_rows(text, wanted) if path.suffix == ".xml" else _yaml_rows(text)
        for architecture, name, facts in rows:
            if architecture in found:
                _define(found[architecture], name, facts)
    except OSError as error:
        cause = remedy(error)
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError) as error:
        cause = str(error) if type(error) is ValueError else "its layout is not one that we know"
    else:
        return found
    problem = f"cannot read the counter definitions {path}: {cause}"
    return dict.fromkeys(wanted, Definitions(path, {}, {}, problem))


def read_definitions(
    architectures: Collection[str], installations: Iterable[Path], environment: Mapping[str, str]
) -> dict[str, Definitions]:
    """Return each architecture's definitions, from the first file that has any for it."""
    folders = [Path(environment[OVERRIDE])] if environment.get(OVERRIDE) else []
    folders += (root / folder for root in installations for folder in _FOLDERS)
    found = {architecture: Definitions(None, {}, {}) for architecture in architectures}
    for path in (folder / name for folder in folders for name in _NAMES):
        wanted = [
            architecture
            for architecture, known in found.items()
            if not (known.events or known.problem)
        ]
        if wanted and os.path.isfile(path):
            found |= _read(path, wanted)
    return found
