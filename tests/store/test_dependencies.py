import ast
import sys
import tomllib
from importlib.metadata import packages_distributions

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support import ROOT


def imported_packages():
    for file in [*ROOT.glob("library/**/*.py"), *ROOT.glob("sidecar/**/*.py")]:
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module.partition(".")[0]


def test_every_package_that_the_library_or_the_sidecar_imports_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    groups = [project["dependencies"], *project["optional-dependencies"].values()]
    declared = {canonicalize_name(Requirement(line).name) for group in groups for line in group}
    providers = packages_distributions()
    others = {n for n in imported_packages() if not n.startswith("piton")} - sys.stdlib_module_names
    assert "pycurl" in others
    assert [n for n in others if not declared & set(map(canonicalize_name, providers[n]))] == []
