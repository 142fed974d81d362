"""What `dir()`, tab completion and `help()` show of the library."""

import inspect
import pydoc
import types

import pytest

import tracer

MODULES = [tracer]
MODULES += [
    member
    for member in (getattr(tracer, name) for name in tracer.__all__)
    if isinstance(member, types.ModuleType)
]


@pytest.mark.parametrize("module", MODULES, ids=lambda module: module.__name__)
def test_a_module_lists_its_public_names_and_no_others(module):
    assert [name for name in dir(module) if not name.startswith("_")] == sorted(module.__all__)


@pytest.mark.parametrize("module", MODULES, ids=lambda module: module.__name__)
def test_every_public_name_has_a_docstring_of_its_own(module):
    def stands_alone(thing):
        text = (thing.__doc__ or "").strip()
        return len(text.split()) >= 4 and not text.startswith("As `")

    assert [name for name in module.__all__ if not stands_alone(getattr(module, name))] == []


def test_help_shows_the_functions_with_their_arguments():
    page = pydoc.plain(pydoc.render_doc(tracer))
    assert "open_trace(*, sources" in page
    assert inspect.getdoc(tracer.mark).splitlines()[0] in page
