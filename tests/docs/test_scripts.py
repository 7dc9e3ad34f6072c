"""The benchmarks and examples, most of which no test runs, import names that exist."""

import ast
from importlib import import_module
from importlib.util import find_spec

import pytest

from tests.docs.pages import ROOT

SCRIPTS = sorted([*ROOT.glob("benchmarks/**/*.py"), *ROOT.glob("examples/*.py")])


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.name)
def test_imports_from_stoker_exist(script):
    missing = [
        f"{node.module}.{alias.name}"
        for node in ast.walk(ast.parse(script.read_text()))
        if isinstance(node, ast.ImportFrom) and (node.module or "").split(".")[0] == "stoker"
        for alias in node.names
        if not hasattr(import_module(node.module), alias.name)
        and not find_spec(f"{node.module}.{alias.name}")  # a module that nothing has imported yet
    ]
    assert not missing
