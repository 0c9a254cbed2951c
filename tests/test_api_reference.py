"""Checks docs/api.md against the public names and their signatures."""

import inspect
import pkgutil
import re

import pytest
from helpers.paths import PROJECT_DIRECTORY

import casebench

PAGE_TEXT = (PROJECT_DIRECTORY / "docs/api.md").read_text(encoding="utf-8")
# A signature starts a line, and continues on indented lines.
DOCUMENTED_SIGNATURES = dict(re.findall(r"^(casebench\.[\w.]+)(\(.*(?:\n {4}.*)*)", PAGE_TEXT, re.M))


def format_signature(function):
    """Return the signature of `function` without annotations. A default that is not a literal is `...`."""
    parameters = []
    for parameter in inspect.signature(function).parameters.values():
        default = parameter.default
        if default is not parameter.empty and not isinstance(default, str | int | float | tuple | None):
            default = ...
        parameters.append(parameter.replace(annotation=parameter.empty, default=default))
    return str(inspect.Signature(parameters)).replace("Ellipsis", "...").replace("'", '"')


@pytest.mark.parametrize("name", casebench.__all__)
def test_api_reference_mentions_public_name(name):
    assert re.search(rf"casebench\.{name}\b|`{name}`", PAGE_TEXT)


@pytest.mark.parametrize("name", DOCUMENTED_SIGNATURES)
def test_api_reference_matches_signature(name):
    module_name, _, attribute = name.rpartition(".")
    function = getattr(pkgutil.resolve_name(module_name), attribute)
    assert " ".join(DOCUMENTED_SIGNATURES[name].split()) == format_signature(function)
