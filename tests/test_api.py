"""The public names, and their reference page."""

import ast
import runpy
from importlib import import_module

import pytest

import tfglow
from tests.support import ROOT

pytestmark = [pytest.mark.quick, pytest.mark.usefixtures("tf")]


@pytest.mark.parametrize("module", tfglow.API)
def test_each_name_is_in_the_package_and_in_its_module(module):
    for name in tfglow.API[module]:
        assert getattr(tfglow, name) is getattr(import_module(module), name)


@pytest.mark.parametrize("example", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.name)
def test_an_example_imports_only_public_names(example):
    public = tfglow.API | {"tfglow": ["train", *tfglow.__all__]}
    for node in ast.walk(ast.parse(example.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("tfglow"):
            assert {alias.name for alias in node.names} <= set(public.get(node.module, ())), node.module


def test_what_the_released_examples_import_is_still_there():
    from tfglow.inference.inputs import MAX_STEPS
    from tfglow.ranges import whole

    assert whole(1, MAX_STEPS)("150") == 150


def test_the_reference_page_is_current():
    script = runpy.run_path(str(ROOT / "scripts" / "api_reference.py"))
    assert script["PAGE"].read_text() == script["render"](), "run: python scripts/api_reference.py"
