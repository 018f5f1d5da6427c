"""The public surface. After adding to it, run `make api` to update the snapshot."""

import doctest
import inspect
import json

import pytest
from support import ROOT, python

import pytbbobs as tbb
from pytbbobs import flow

SNAPSHOT = ROOT / "tests" / "data" / "api.json"
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def public_names():
    from pytbbobs import distributed

    for module in (tbb, flow, tbb.info, tbb.memory, tbb.this_task_arena, distributed):
        for name in module.__all__:
            yield f"{module.__name__}.{name}", (value := getattr(module, name))
            for base in reversed(value.__mro__) if inspect.isclass(value) else ():
                for member in vars(base) if base.__module__.startswith("pytbbobs") else ():
                    if member[0] != "_" or member in (
                        "__init__",
                        "__enter__",
                        "__iter__",
                        "__aiter__",
                    ):
                        yield f"{module.__name__}.{name}.{member}", getattr(value, member)


def parameters(value):
    if not inspect.isfunction(value):
        return []
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(value).parameters.values()
    ]


def test_nothing_has_been_removed_or_narrowed():
    now = {name: parameters(value) for name, value in public_names()}
    for name, old in json.loads(SNAPSHOT.read_text()).items():
        assert name in now
        new = {parameter[0]: parameter for parameter in now[name]}
        for position, (parameter, kind, default) in enumerate(old):
            _, new_kind, new_default = new.pop(parameter)
            assert new_kind in (kind, "POSITIONAL_OR_KEYWORD") and default in (None, new_default), (
                name
            )
            assert kind not in POSITIONAL or now[name][position][0] == parameter, name
        assert all(default or kind.startswith("VAR") for _, kind, default in new.values()), name


def test_the_snapshot_is_complete():
    assert {name for name, _ in public_names()} == json.loads(SNAPSHOT.read_text()).keys(), __doc__


def test_every_public_name_has_a_docstring_and_a_public_module():
    for name, value in public_names():
        if (callable(value) or isinstance(value, property)) and "__" not in name:
            assert value.__doc__, name
        if inspect.isclass(value):
            assert f"{value.__module__}.{value.__name__}" == name


def test_the_examples_in_docstrings_pass():
    parser, runner, report = doctest.DocTestParser(), doctest.DocTestRunner(verbose=False), []
    docstrings = {value.__doc__: name for name, value in public_names() if callable(value)}
    for docstring, name in docstrings.items():
        examples = parser.get_doctest(docstring or "", {"tbb": tbb, "flow": flow}, name, None, 0)
        runner.run(examples, out=report.append)
    assert runner.tries and not runner.failures, "".join(report)


def test_objects_print_usefully(g):
    node = flow.JoinNode(g, 2, name="pair")
    shown = [
        g.arena,
        g,
        node,
        node.inputs[1],
        tbb.Pipeline([]).map(abs),
        tbb.TaskGroup(),
        flow.EMPTY,
    ]
    assert list(map(repr, shown)) == [
        "<pytbbobs.TaskArena max_concurrency=4 reserved_slots=1 active>",
        "<pytbbobs.flow.Graph nodes=1 idle>",
        "<pytbbobs.flow.JoinNode 'pair'>",
        "<pytbbobs.flow.InputPort 1 of 'pair'>",
        "<pytbbobs.Pipeline source >> map>",
        "<pytbbobs.TaskGroup idle>",
        "flow.EMPTY",
    ]


TYPED = """
from collections.abc import Iterator
from typing import assert_type
import pytbbobs as tbb
from pytbbobs import flow

def size(text: str) -> int: return len(text)
async def half(number: int) -> float: return number / 2

words = tbb.Pipeline(["a b"]).flat_map(str.split)
assert_type(words.map(size).filter(bool).map(half).batch(2), tbb.Pipeline[list[float]])
def sizes(texts: list[str]) -> list[int]: return list(map(len, texts))
def padded(width: int, text: str) -> bytes: return text.center(width).encode()
def pairs(texts: Iterator[str]) -> Iterator[tuple[str, str]]: return zip(texts, texts)
assert_type(words.map_batches(sizes, 8, timeout=1).map(half, in_order=True), tbb.Pipeline[float])
assert_type(words.map(padded, setup=int), tbb.Pipeline[bytes])
assert_type(words.filter(padded, setup=int).apply(pairs), tbb.Pipeline[tuple[str, str]])
assert_type(tbb.Pipeline.merge(["a"], words, ordered=False), tbb.Pipeline[str])
assert_type(tbb.Pipeline().map(size).serve().submit("a").result(), int)
assert_type(tbb.TaskArena().execute(size, "a"), int)
assert_type(tbb.parallel_reduce(range(3), 0, lambda part, n: n + sum(part), max), int)
assert_type(tbb.parallel_invoke(lambda: 1, lambda: "a"), tuple[int, str])
tbb.parallel_for((range(2), range(2)), lambda tile: tile[1].start)
tbb.parallel_for_each(["a"], lambda word, feeder: feeder.add(word), feeder=True)
g = flow.Graph()
node = flow.FunctionNode(g, 1, size)
assert_type(node, flow.FunctionNode[str, int])
flow.InputNode(g, ["a"]) >> node

words.map(size).map(size)  # wrong
tbb.TaskArena().execute(size, 1)  # wrong
words.map(size).map_batches(sizes, 2)  # wrong
words.map(size).apply(pairs)  # wrong
words.map(padded)  # wrong
tbb.parallel_for(range(2), size)  # wrong
tbb.TaskGroup().run(size, 1)  # wrong
node.try_put(1)  # wrong
node >> node  # wrong
"""


@pytest.mark.timeout(300)
def test_a_checker_infers_item_types_and_flags_what_does_not_fit(tmp_path):
    (tmp_path / "typed.py").write_text(TYPED)
    result = python("-m", "mypy", "--strict", "typed.py", cwd=tmp_path, timeout=280)
    flagged = {int(line.split(":")[1]) for line in result.stdout.splitlines() if ": error:" in line}
    wrong = {number for number, line in enumerate(TYPED.split("\n"), 1) if "# wrong" in line}
    assert flagged == wrong, result.stdout


if __name__ == "__main__":
    rows = {name: json.dumps(parameters(value)) for name, value in public_names()}
    SNAPSHOT.write_text("{\n" + ",\n".join(f'"{n}": {row}' for n, row in rows.items()) + "\n}\n")
