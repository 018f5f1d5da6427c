"""The examples, and every Python block in the manual."""

import re

import pytest
from support import CPUS, ROOT, python, topology_env, two_cpus

EXAMPLES = ROOT / "examples"
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```python" in page.read_text()
]


def output(*arguments, **options):
    result = python("-W", "error", *arguments, **options)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.splitlines()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("pinning_observer", "CPUs for each body: {1}; restored: True"),
        ("isolation", "2000 squares"),
        ("wavefront", "705432 paths"),
        ("dining_philosophers", "meals: [100, 100, 100, 100, 100]"),
        ("async_handover", "[1, 1, 2, 6, 24, 120]"),
    ],
)
def test_examples(name, expected):
    assert output(EXAMPLES / f"{name}.py") == [expected]


@two_cpus
@pytest.mark.parametrize(
    ("name", "topology", "expected"),
    [
        ("fastest_cores", "hybrid-reversed", ["on {a}"]),
        ("moving_a_graph", "two-numa", ["node 0: {a}", "node 1: {b}", "still: {b}"]),
        ("graph_per_numa_node", "two-numa", ["node 0: {a}", "node 1: {b}"]),
        ("one_thread_per_core", "smt", ["pinned: 1 on {a}", "free: 1 on {both}"]),
    ],
)
def test_placement_examples(name, topology, expected):
    masks = {"a": {CPUS[0]}, "b": {CPUS[1]}, "both": set(CPUS[:2])}
    with topology_env(topology) as env:
        lines = output(EXAMPLES / f"{name}.py", env=env, cpus=CPUS[:2])
    assert lines == [line.format(**masks) for line in expected]


def test_find_duplicates(tmp_path):
    (tmp_path / "deep").mkdir()
    for name, content in {"a": "x", "deep/é b": "x", "c": "y", "d": "", "e": ""}.items():
        (tmp_path / name).write_text(content)
    (tmp_path / "link").symlink_to("c")
    assert output(EXAMPLES / "find_duplicates.py", tmp_path) == ["['a', 'deep/é b']", "['d', 'e']"]


def test_thumbnails_skips_a_corrupt_image(tmp_path):
    from PIL import Image

    Image.new("RGBA", (512, 256)).save(tmp_path / "wide.png")
    Image.effect_noise((300, 600), 50).save(tmp_path / "tall.JPG")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "tall.JPG").read_bytes()[:2000])
    result = python(EXAMPLES / "thumbnails.py", tmp_path, tmp_path / "out")
    assert (result.stdout, result.stderr[:16]) == ("2 thumbnails\n", "skipped cut.jpg:")
    for name, size in {"wide.png.jpg": (128, 64), "tall.JPG.jpg": (64, 128)}.items():
        with Image.open(tmp_path / "out" / name) as thumbnail:
            assert thumbnail.size == size


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_code_runs_and_prints_what_its_comments_say(page, tmp_path):
    """A page's blocks make one script. `print(...)  # prints: text` promises a line of output."""
    source = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    (tmp_path / "page.py").write_text(source)
    result = python("page.py", cwd=tmp_path)
    assert (result.returncode, result.stderr) == (0, "")
    printed = iter(result.stdout.splitlines())
    for promised in re.findall(r"# prints: (.*)", source):
        assert promised in printed
