"""The package as it installs, and the direction of its imports."""

import ast
import os
import runpy
import shutil
import subprocess
import sys
import zipfile
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# What each package may import, besides itself.
ALLOWED_DEPENDENCIES = {
    "runtime": set(),
    "ledgers": {"runtime"},
    "models": {"runtime"},
    "bank": {"runtime", "models"},
    "evals": {"runtime", "ledgers", "models", "bank"},
    "distill": {"runtime", "ledgers", "models", "bank", "evals"},
}
# Each subpackage of distill may import only those before it.
DISTILL_ORDER = (
    *("student", "losses", "config", "init", "runs", "train"),
    *("export", "pipeline", "inference", "cli", "adapt", "demo"),
)
# Modules that a directory must not import.
FORBIDDEN_IMPORTS = {
    "models": ("open_clip", "timm", "transformers"),
    "bank/store": ("loopclip.bank.write", "loopclip.bank.teachers"),
    "bank/teachers": ("loopclip.bank.write",),
}


def iterate_imports(directory):
    """Yield each file with each full name that it imports, inside functions too."""
    paths = sorted((ROOT / directory).rglob("*.py"))
    assert paths
    for path in paths:
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from ((path, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{path} has a relative import"
                yield from ((path, f"{node.module}.{alias.name}") for alias in node.names)


@pytest.mark.parametrize("package", ALLOWED_DEPENDENCIES)
def test_imports_point_one_way(package):
    project_names = ("loopclip", "cli", "benchmarks", "tests", *ALLOWED_DEPENDENCIES)
    allowed = tuple(f"loopclip.{name}." for name in {package, *ALLOWED_DEPENDENCIES[package]})
    imports = [(path, name) for path, name in iterate_imports(package) if name.partition(".")[0] in project_names]
    assert [(path, name) for path, name in imports if not name.startswith(allowed)] == []


def test_distill_subpackages_import_only_earlier_ones():
    """`index` raises for a subpackage that DISTILL_ORDER lacks."""
    violations = []
    for path, name in iterate_imports("distill"):
        if name.startswith("loopclip.distill."):
            importer = path.relative_to(ROOT / "distill").parts[0].removesuffix(".py")
            if DISTILL_ORDER.index(name.split(".")[2]) > DISTILL_ORDER.index(importer):
                violations.append((path, name))
    assert violations == []


@pytest.mark.parametrize("directory", FORBIDDEN_IMPORTS)
def test_inner_directories_avoid_forbidden_imports(directory):
    forbidden = FORBIDDEN_IMPORTS[directory]
    assert all(find_spec(module) for module in forbidden)  # a stale name would forbid nothing
    assert [(path, name) for path, name in iterate_imports(directory) if name.startswith(forbidden)] == []


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """An unpacked wheel. It is built from a copy, since setuptools leaves files beside the source."""
    source = tmp_path_factory.mktemp("source")
    out = tmp_path_factory.mktemp("wheel")
    for directory in (*ALLOWED_DEPENDENCIES, "benchmarks", "docs", "tests"):
        shutil.copytree(ROOT / directory, source / directory, ignore=shutil.ignore_patterns("__pycache__"))
    for file in filter(Path.is_file, ROOT.iterdir()):
        shutil.copy(file, source)
    build = "import sys, setuptools.build_meta as backend; backend.build_wheel(sys.argv[1])"
    subprocess.run([sys.executable, "-c", build, out], cwd=source, check=True)
    with zipfile.ZipFile(next(out.glob("*.whl"))) as wheel:
        wheel.extractall(out / "site")
    return out / "site"


def test_a_wheel_takes_one_name(installed):
    assert [path.name for path in installed.iterdir() if path.suffix != ".dist-info"] == ["loopclip"]
    assert {path.name for path in (installed / "loopclip").iterdir() if path.is_dir()} == set(ALLOWED_DEPENDENCIES)


def test_a_wheel_holds_every_module_and_data_file(installed):
    files = [
        path.relative_to(ROOT)
        for package in ALLOWED_DEPENDENCIES
        for path in (ROOT / package).rglob("[!.]*")
        if path.is_file()
    ]
    needed = [path for path in files if path.suffix != ".pyc" and not path.is_relative_to("ledgers/reference")]
    needed += map(Path, ("__init__.py", "cli.py", "py.typed"))
    assert [path for path in needed if not (installed / "loopclip" / path).exists()] == []


def test_a_users_modules_may_have_our_package_names(installed, tmp_path):
    for name in (*ALLOWED_DEPENDENCIES, "cli"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the wrong module was imported')")
    program = "import loopclip.cli; print(loopclip.cli.__file__); loopclip.cli.main()"
    environment = os.environ | {"PYTHONPATH": str(installed), "PYTHONDONTWRITEBYTECODE": "1"}
    output = subprocess.check_output(
        [sys.executable, "-c", program, "--help"], cwd=tmp_path, env=environment, text=True
    )
    assert output.startswith(str(installed)) and "distill" in output


def test_the_top_module_imports_under_any_name():
    """pytest imports it, and calls it `__init__` in a checkout such as loopclip-main."""
    assert "UserError" in runpy.run_path(str(ROOT / "__init__.py"), run_name="__init__")
