"""Each folder uses only those before it, and no files import or include each other in a circle."""

import ast
import graphlib
import re

import pytest
from support import ROOT

CPP, PACKAGE = ROOT / "src" / "cpp", ROOT / "src" / "pytbbobs"
CPP_LAYERS = "platform tbb_private python trace arena wait tasks flow pipeline bindings"
PYTHON_LAYERS = """_core _runtime _arenas _tasks flow _pipeline _tracing _integrations
    info memory this_task_arena distributed __init__ demo _cli __main__"""
CPP_FILES = {str(path.relative_to(CPP)): path.read_text() for path in CPP.rglob("*.?pp")}


def includes():
    return {name: set(re.findall(r'#include "(.*)"', text)) for name, text in CPP_FILES.items()}


def imports():
    """Those inside functions, and those for type checkers, count too."""
    paths = {
        ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path
        for pattern in ("*.py", "*.pyi")
        for path in PACKAGE.rglob(pattern)
    }

    def file_of(name):
        if not name.startswith("pytbbobs"):
            return None
        found = next((each for each in (name, f"{name}.__init__") if each in paths), None)
        return found.replace(".", "/")[9:] if found else file_of(name.rpartition(".")[0])

    def imported_by(path):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                assert node.level == 0, path
                yield from (f"{node.module}.{alias.name}" for alias in node.names)
            elif isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)

    return {
        file_of(name): set(map(file_of, imported_by(path))) - {None} for name, path in paths.items()
    }


@pytest.mark.parametrize(("uses", "layers"), [(includes, CPP_LAYERS), (imports, PYTHON_LAYERS)])
def test_no_arrow_runs_against_the_layers_or_in_a_circle(uses, layers):
    def level(name):
        return layers.split().index(name.partition("/")[0])

    graph = uses()
    assert sum(map(len, graph.values())) > len(graph)
    assert [(a, b) for a, used in graph.items() for b in used if level(b) > level(a)] == []
    graphlib.TopologicalSorter(graph).prepare()


@pytest.mark.parametrize(
    ("pattern", "folders"),
    [
        (r"tbb::detail|\b[dr]\d::|\bmy_\w+|register_(succ|pred)ecessor", "tbb_private"),
        (r"#include <pybind11", "bindings"),
        (r"#include <(oneapi|Python)", CPP_LAYERS.removeprefix("platform")),
    ],
)
def test_libraries_are_used_only_where_they_belong(pattern, folders):
    users = {name.partition("/")[0] for name, text in CPP_FILES.items() if re.search(pattern, text)}
    assert users and users <= set(folders.split())


def test_every_header_and_module_opens_with_its_job():
    silent = [
        name
        for name, text in CPP_FILES.items()
        if not text.startswith("//") and (name[-3:] == "hpp" or f"{name[:-3]}hpp" not in CPP_FILES)
    ]
    silent += [path for path in PACKAGE.rglob("*.py") if not path.read_text().startswith('"""')]
    assert silent == []
