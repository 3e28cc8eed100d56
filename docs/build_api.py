"""Rewrites docs/api.md from the docstrings of the public names: `python docs/build_api.py`."""

import inspect
import re
from collections.abc import Callable, Iterator
from importlib import import_module
from itertools import batched
from pathlib import Path
from typing import Any

PAGE = Path(__file__).with_name("api.md")
MODULES = ("survpfn", "survpfn.plots")
INTRODUCTION = (
    "# API reference\n\nBuilt from the docstrings by `python docs/build_api.py`. Change those, not this page."
)
LIST_SECTIONS = ("Parameters", "Attributes", "Returns", "Raises", "Warns")
UNDOCUMENTED = "This has no docstring."


def build_page() -> str:
    sections = [INTRODUCTION]
    for module in map(import_module, MODULES):
        sections += [f"## `{module.__name__}`", _format_docstring(module)]
        for name in module.__all__:
            sections += _render_entry(name, getattr(module, name))
    return "\n\n".join(sections) + "\n"


def _render_entry(name: str, public_object: Any) -> Iterator[str]:
    yield f"### `{name}`"
    if inspect.isclass(public_object) and issubclass(public_object, BaseException):
        yield f"{_format_docstring(public_object)} A kind of `{public_object.__base__.__name__}`."
        return
    yield from (f"```text\n{name}{_format_parameters(public_object)}\n```", _format_docstring(public_object))
    for member in _list_members(public_object) if inspect.isclass(public_object) else ():
        value = getattr(public_object, member)
        call = _format_parameters(value) if callable(value) else ""
        yield from (f"#### `{name}.{member}`", f"```text\n{member}{call}\n```", _format_docstring(value))


def _list_members(cls: type) -> list[str]:
    """Return the public methods and properties in the order of the source, without those that scikit-learn adds."""
    package_classes = [base for base in cls.__mro__ if _is_defined_in_package(base)]
    names = dict.fromkeys(name for base in package_classes for name in vars(base) if not name.startswith("_"))
    return [
        name for name in names if isinstance(value := getattr(cls, name), property) or _is_defined_in_package(value)
    ]


def _is_defined_in_package(public_object: object) -> bool:
    return callable(public_object) and public_object.__module__.startswith("survpfn")


def _format_parameters(function: Callable[..., object]) -> str:
    """Return the signature without annotations, whose spelling depends on library versions."""
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters if p.name != "self"]))


def _format_docstring(public_object: object) -> str:
    """Return the NumPy-style docstring as Markdown: each section gets a bold title, and its entries become a list."""
    summary, *sections = re.split(r"\n+(\w[\w ]*)\n-{3,}\n", inspect.getdoc(public_object) or UNDOCUMENTED)
    paragraphs = [summary]
    for title, body in batched(sections, 2, strict=True):
        paragraphs += [f"**{title}**", _format_entries(body) if title in LIST_SECTIONS else body]
    return "\n\n".join(paragraphs)


def _format_entries(body: str) -> str:
    entries = (entry.partition("\n") for entry in re.split(r"\n+(?=\S)", body))
    return "\n".join(f"- `{head}`: {' '.join(text.split())}".removesuffix(": ") for head, _, text in entries)


if __name__ == "__main__":
    PAGE.write_text(build_page(), encoding="utf-8")
