"""The fitting layer knows no model, and nothing imports in a circle."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

import jaxattn
from jaxattn.models.diffusion.boundaries import BOUNDARY_PARAMETERS, NAMED
from jaxattn.models.diffusion.parameters import PARAMETERS

ROOT = Path(jaxattn.__file__).parent
NAMES = {"ddm", *NAMED, *BOUNDARY_PARAMETERS, *PARAMETERS}
# These are ordinary words too, so only a whole string that is one of them counts.
WORDS = {
    "constant",
    "linear",
    "optimal",
    "height",
    "rate",
    "g",
    "h",
    "scale",
    "shape",
    "cost",
    "start",
}
GENERAL = [
    path
    for package in ("fitting", "bayes")
    for path in sorted((ROOT / package).rglob("*.py"))
    if path.name != "migration.py"
]


def code_words(path):
    """Yield the strings, other than docstrings, and the identifiers of a file."""
    tree = ast.parse(path.read_text("utf-8"))
    docstrings = {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    docstrings |= {
        id(part)
        for node in ast.walk(tree)
        if getattr(node, "format_spec", None)
        for part in node.format_spec.values
    }
    for node in ast.walk(tree):
        if (
            isinstance(node, ast.Constant)
            and isinstance(node.value, str)
            and id(node) not in docstrings
        ):
            yield from (
                [node.value] if node.value in WORDS else set(re.findall(r"\w+", node.value)) - WORDS
            )
        for field in ("id", "attr", "arg", "module"):
            yield from set(str(getattr(node, field, "")).split(".")) - WORDS


@pytest.mark.parametrize("path", GENERAL, ids=lambda path: path.relative_to(ROOT).as_posix())
def test_no_model_boundary_or_parameter_is_named(path):
    assert NAMES.union(["diffusion"]).intersection(code_words(path)) == set()


def test_that_check_can_fail():
    assert {"drift", "ddm", "diffusion"} <= set(code_words(ROOT / "fitting/results/migration.py"))


def test_no_import_is_in_a_circle_even_for_types_or_inside_a_function():
    def name(path):
        return ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(
            ".__init__"
        )

    files = {name(path): path for path in ROOT.rglob("*.py")}
    graph = {module: set() for module in files}
    for module, path in files.items():
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module in files:
                targets = (f"{node.module}.{alias.name}" for alias in node.names)
                graph[module] |= {each if each in files else node.module for each in targets}
    # The package's own names load on first use.
    graph["jaxattn"] = set()
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(files)


@pytest.mark.slow
def test_the_help_has_every_parameter_and_does_not_wait_for_jax():
    code = (
        "import sys; from jaxattn.cli.main import app;"
        "app(['fit', '--help'], standalone_mode=False);"
        "print({'jax', 'numpy', 'pandas'} & set(sys.modules))"
    )
    said = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout
    assert said.endswith("set()\n")
    assert all(
        f"--{name.replace('_', '-')} VALUE" in said for name in (*PARAMETERS, *BOUNDARY_PARAMETERS)
    )
