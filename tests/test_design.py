"""The limits on the source's structure that the import-linter contracts in pyproject.toml cannot state."""

import ast
import re
from collections import Counter, defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

import grimp

from eaves.targets import TARGETS

ROOT = Path(__file__).parents[1]
PACKAGES = ("eaves", "egraph", "lowering", "service", "tensor_ir")
MOST_MODULES = 15
LISTS = {"rules", "ops"}
"""Folders with a file for each theme, which grow with what Eaves supports."""


def sources(*suffixes):
    paths = (path for package in PACKAGES for path in (ROOT / package).rglob("*") if path.suffix in suffixes)
    return {path.relative_to(ROOT): path.read_text() for path in paths}


def test_no_imports_run_in_a_circle():
    """Lazy imports and those for type checking count too."""
    graph = grimp.build_graph(*PACKAGES, cache_dir=None)
    TopologicalSorter({module: graph.find_modules_directly_imported_by(module) for module in graph.modules}).prepare()


def test_no_folder_has_too_many_modules():
    counts = Counter(path.parent for path in sources(".py") if path.stem != "__init__")
    assert [folder for folder, count in counts.items() if count > MOST_MODULES and folder.name not in LISTS] == []


def test_no_two_classes_have_one_name():
    places = defaultdict(list)
    for path, text in sources(".py").items():
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.ClassDef):
                places[node.name].append(path)
    assert {name: paths for name, paths in places.items() if len(paths) > 1} == {}


def test_one_module_alone_names_the_private_modules_of_jax():
    """import-linter sees `jax` as one module."""
    naming = [path for path, text in sources(".py").items() if re.search(r"\b_src\b", text)]
    assert naming == [Path("lowering/jax_internals.py")]


def test_only_the_targets_ask_which_target_a_job_has():
    """A contract keeps their classes from the other modules, which leaves asking by name."""
    name = rf"""[(\[{{]*["'](?:{"|".join(TARGETS)}):?["']"""
    compared = r"(?:[=!]==?|\bin\b|\.startswith)"
    subject = r"(?:target|artifact)\S*(?: \S+\))?"
    asks = re.compile(rf"{subject} ?{compared} ?{name}|{name} {compared} \S*target|\bcase {name}", re.I)
    outside = {path: text for path, text in sources(".py", ".js", ".html").items() if "targets" not in path.parts}
    assert [f"{path}: {found[0]}" for path, text in outside.items() for found in asks.finditer(text)] == []
