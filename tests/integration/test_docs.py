"""The code in the manual and in the docstrings runs, and every export is documented."""

import dataclasses
import doctest
import importlib
import inspect
import re

import pytest

import jaxgd
from tests.support.paths import PROJECT_DIRECTORY

PACKAGE_DIRECTORY = PROJECT_DIRECTORY / "jaxgd"
MARKDOWN_PATHS = [PROJECT_DIRECTORY / "README.md", *sorted(PROJECT_DIRECTORY.glob("docs/*.md"))]
PAGES_WITH_CODE = [path for path in MARKDOWN_PATHS if "```python" in path.read_text("utf-8")]
SOURCES_WITH_DOCTESTS = [path for path in sorted(PACKAGE_DIRECTORY.rglob("*.py")) if ">>>" in path.read_text("utf-8")]


@pytest.mark.parametrize("path", PAGES_WITH_CODE, ids=lambda path: path.name)
@pytest.mark.slow
def test_manual_page_code_runs(path):
    code_blocks = re.findall(r"```python\n(.*?)```", path.read_text("utf-8"), re.DOTALL)
    exec("\n".join(code_blocks), {"__name__": "page"})


@pytest.mark.parametrize("path", SOURCES_WITH_DOCTESTS, ids=lambda path: path.relative_to(PACKAGE_DIRECTORY).as_posix())
@pytest.mark.slow
def test_module_doctests_pass(path):
    module_name = ".".join(path.relative_to(PROJECT_DIRECTORY).with_suffix("").parts)
    results = doctest.testmod(importlib.import_module(module_name))
    assert results.attempted > 0
    assert results.failed == 0


def iterate_exports(module):
    """Yields the public functions and classes of `module` and of the modules that it exports."""
    public_names = [
        name
        for name, value in vars(module).items()
        if getattr(value, "__module__", None) == module.__name__ and not name.startswith("_")
    ]
    for name in getattr(module, "__all__", public_names):
        value = getattr(module, name)
        if inspect.ismodule(value):
            yield from iterate_exports(value)
        else:
            yield value


def list_documented_parameters(export):
    """Returns the names under "Attributes:" for a record class, and under "Args:" for any other export."""
    is_record = dataclasses.is_dataclass(export) or hasattr(export, "_fields")
    heading = "Attributes" if is_record else "Args"
    section = re.search(rf"^{heading}:\n((?: .*\n?)+)", inspect.cleandoc(export.__doc__ or ""), re.MULTILINE)
    if section is None:
        return []
    return re.findall(r"^    \**(\w+):", section[1], re.MULTILINE)


def list_own_parameters(export):
    """Returns the names in the signature, less the fields that a dataclass inherits."""
    if export in (jaxgd.Status, jaxgd.ConvergenceWarning):
        return []
    inherited_fields = getattr(getattr(export, "__base__", None), "__dataclass_fields__", ())
    return [name for name in inspect.signature(export).parameters if name not in inherited_fields]


def is_documented(export):
    has_doctest = ">>>" in (export.__doc__ or "")
    return has_doctest and sorted(list_documented_parameters(export)) == sorted(list_own_parameters(export))


def test_every_export_has_a_doctest_and_lists_its_parameters():
    assert not {export.__name__ for export in iterate_exports(jaxgd) if not is_documented(export)}
