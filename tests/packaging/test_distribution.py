"""What `pip install` delivers."""

import ast
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tomllib
import zipfile
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import tfglow
from tests.support import ROOT, run_python

pytestmark = pytest.mark.quick

LINKS = ["train.py", "model.py", "tfops.py", "data_loaders"]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
DECLARED = [Requirement(line) for lines in (PROJECT["dependencies"], *EXTRAS.values()) for line in lines]
IGNORED = ["data_loaders/.mypy_cache/private.json", "tfglow/.ruff_cache/private.json", "logs/private.json"]


def build(tree, target):
    command = [sys.executable, "-P", "-m", "hatchling", "build", "--target", target]
    subprocess.run(command, cwd=tree, check=True, capture_output=True)
    return next((tree / "dist").glob("*.whl" if target == "wheel" else "*.tar.gz"))


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A copy of the sources, with files lying about that git ignores."""
    tree = tmp_path_factory.mktemp("checkout")
    for name in ["tfglow", *LINKS, "pyproject.toml", "README.md", "LICENSE", ".gitignore"]:
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, tree / name, symlinks=True)
        else:
            shutil.copy(ROOT / name, tree / name)
    for name in IGNORED:
        (tree / name).parent.mkdir(exist_ok=True)
        (tree / name).write_text("{}")
    return tree


@pytest.fixture(scope="module")
def wheel(checkout):
    with zipfile.ZipFile(build(checkout, "wheel")) as archive:
        yield archive


def source_files():
    """Paths under tfglow/, through the links."""
    for folder, folders, files in os.walk(ROOT / "tfglow", followlinks=True):
        folders[:] = [name for name in folders if name != "__pycache__" and not name.startswith(".")]
        yield from (os.path.relpath(os.path.join(folder, name), ROOT) for name in files)


@pytest.mark.parametrize("name", LINKS)
def test_the_package_links_to_the_files_at_the_top(name):
    link = ROOT / "tfglow" / name
    assert link.is_symlink(), f"`sed -i` makes a copy of a link. Keep the edit, then: ln -sf ../{name} {link}"
    assert os.readlink(link) == f"../{name}"
    assert not (ROOT / name).is_symlink()


def test_the_wheel_holds_each_source_file_once_and_nothing_that_git_ignores(wheel):
    shipped = [name for name in wheel.namelist() if ".dist-info/" not in name]
    assert sorted(shipped) == sorted(source_files())
    assert wheel.read("tfglow/model.py") == (ROOT / "model.py").read_bytes()


def test_the_sdist_builds_the_same_wheel(checkout, wheel, tmp_path):
    sdist = build(checkout, "sdist")
    with tarfile.open(sdist) as archive:
        assert not [name for name in archive.getnames() if "private" in name]
    subprocess.run(["tar", "-xf", sdist, "-C", tmp_path, "--strip-components=1"], check=True)
    with zipfile.ZipFile(build(tmp_path, "wheel")) as rebuilt:
        assert sorted(rebuilt.namelist()) == sorted(wheel.namelist())


def test_an_installed_copy_ignores_the_users_own_modules(wheel, tmp_path):
    wheel.extractall(tmp_path / "installed")
    for name in LINKS:
        (tmp_path / f"{name.removesuffix('.py')}.py").write_text("raise SystemExit('the wrong module')")
    program = "import tfglow.train, tfglow.data_loaders as d; print(tfglow.train.__file__, d.__file__)"
    result = run_python("-c", program, cwd=tmp_path, env={"PYTHONPATH": str(tmp_path / "installed")})
    package = tmp_path / "installed" / "tfglow"
    assert result.output.split() == [f"{package}/train.py", f"{package}/data_loaders/__init__.py"]


def test_the_wheel_has_the_packages_version(wheel):
    assert f"tfglow-{tfglow.__version__}.dist-info/METADATA" in wheel.namelist()


def test_every_imported_package_is_declared():
    imported = set()
    for name in (name for name in source_files() if name.endswith(".py")):
        for node in ast.walk(ast.parse((ROOT / name).read_text())):
            if isinstance(node, ast.Import):
                imported |= {alias.name.split(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.split(".")[0])
    declared = {canonicalize_name(requirement.name) for requirement in DECLARED} | {"horovod"}
    providers = metadata.packages_distributions()
    undeclared = {
        module
        for module in imported - sys.stdlib_module_names
        if not declared & {canonicalize_name(name) for name in providers.get(module, [module])}
    }
    assert not undeclared


def test_the_lock_pins_every_requirement_and_names_no_index():
    lines = [line for line in (ROOT / "constraints.txt").read_text().splitlines() if not line.startswith("#")]
    pins = [re.fullmatch(r"([\w.-]+)==([\w.]+)( ; .*)?", line) for line in lines]
    assert all(pins)
    versions = {pin[1]: pin[2] for pin in pins}
    for wanted in (requirement for requirement in DECLARED if requirement.name != "tfglow"):
        assert versions.get(canonicalize_name(wanted.name), "0") != "0", "run scripts/lock.sh"
        assert versions[canonicalize_name(wanted.name)] in wanted.specifier, "run scripts/lock.sh"
