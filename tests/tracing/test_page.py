"""The HTML page, in a real browser."""

import shutil

import pytest
import traces
from browser import chromium
from support import AWKWARD
from traces import call, mark

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="no chromium on PATH")
NODES = ["costly", "cheap", AWKWARD, *(f"stage {number}" for number in range(37))]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """Thread 1 alternates two nodes within each pixel. Thread 2 strays to the other NUMA node."""
    events = [call(1, 1, n / 10, 0.09) for n in range(5000)]
    events += [call(2, 1, n / 10 + 0.09, 0.01) for n in range(5000)]
    events += [call(3, 2, 0, 200), call(2, 2, 100, 50), call(3, 2, 300, 100, cpu=1)]
    events += [call(node, 3, 10 * node, 9) for node in range(4, 41)]
    events += [mark("failure", 3, 2, 400), mark("drop", 4, 3, 40)]
    events += [{"ph": "M", "name": "thread_name", "tid": 2, "args": {"name": AWKWARD}}]
    folder = tmp_path_factory.mktemp("page")
    about = {"missing_events": 5, "recorded_ns": [0, 8 * 10**8], "numa_nodes": {0: 0, 1: 1}}
    trace = traces.load(folder, dict.fromkeys(NODES, 0), events, 2, **about)
    trace.save_html(folder / "run.html")
    return folder / "run.html"


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture
def page(browser, path):
    browser.open(path)
    return browser


def place(page, thread, milliseconds):
    """In the canvas, near the foot of the thread's first lane."""
    lane = f"lanes.findIndex(lane => lane.thread === {thread})"
    return page(f"[Math.round(xOf({milliseconds * 1e6})), AXIS + ROW * ({lane} + 1) - 6]")


def colour_at(page, x, y):
    return "#{:02x}{:02x}{:02x}".format(*page(f"[...context.getImageData({x}, {y}, 1, 1).data]"))


def colour_of(page, start_of_name):
    node = f"data.nodes.findIndex(name => name.startsWith({start_of_name!r}))"
    return page(f"context.fillStyle = colours[{node}], context.fillStyle")


def in_window(page, x, y):
    left, top = page(
        "canvas.scrollIntoView(), (box => [box.x, box.y])(canvas.getBoundingClientRect())"
    )
    return left + x, top + y


def test_it_is_one_file_and_names_stay_text(page, path):
    assert [each["request"]["url"] for each in page.seen("Network.requestWillBeSent")] == [
        path.as_uri()
    ]
    assert page("document.title") == "pytbbobs trace"
    for selector in (".finding strong", "#legend button", "figure", "td"):
        assert "</script>" in page(
            f"[...document.querySelectorAll({selector!r})].map(e => e.textContent).join()"
        )


def test_faults_show_in_the_findings_the_graph_and_the_table(page):
    def texts(selector):
        return " ".join(
            page(f"[...document.querySelectorAll({selector!r})].map(e => e.textContent)")
        )

    assert "raised exceptions" in texts(".finding") and "dropped messages" in texts(".finding")
    assert page("document.querySelectorAll('tr.faulty').length") == 2
    if shutil.which("dot"):
        assert "1 failed" in texts("svg .faulty") and "1 dropped" in texts("svg .faulty")
        assert page("document.querySelector('svg .node text').getBoundingClientRect().height") > 10


def test_a_pixel_has_the_colour_of_its_costliest_node_and_of_the_innermost_call(page):
    assert {colour_at(page, *place(page, 1, time)) for time in range(9, 490, 37)} == {
        colour_of(page, "costly")
    }
    assert colour_at(page, *place(page, 2, 125)) == colour_of(page, "cheap")
    assert colour_at(page, *place(page, 2, 175)) == colour_of(page, "say")
    assert page("new Set(colours).size") == len(NODES)


def test_pointing_and_dragging(page):
    page.mouse("mouseMoved", *in_window(page, *place(page, 2, 350)))
    text = page("pointed.textContent")
    assert all(part in text for part in (": 100 ms, on say", "CPU 1", "outside its CPUs"))
    for kind, time in (("mousePressed", 100), ("mouseMoved", 200), ("mouseReleased", 200)):
        page.mouse(kind, *in_window(page, *place(page, 1, time)))
    assert page("[from / 1e6, to / 1e6]") == pytest.approx([100, 200], abs=2)


def test_the_keyboard_finds_groups_zooms_and_steps(page):
    page.press("Tab", *"CHEAP")
    assert (
        page("[...document.querySelectorAll('td button')].filter(e => e.offsetParent).length") == 1
    )
    assert colour_at(page, *place(page, 1, 50)) == colour_of(page, "cheap")
    page.press("Tab", "N")
    assert page("lanes.map(lane => lane.heading ?? lane.thread)") == [
        *("NUMA node 0", 2, 1, 3),
        *("NUMA node 1", 2),
    ]
    page.press("Tab", "Tab", "+", "+", "ArrowLeft")
    assert page("[from / 1e6, to / 1e6]") == [325, 575]
    page.press("0", "ArrowDown", "n")
    assert page("pointed.textContent").startswith("cheap: 50 ms, on say")


def test_the_end_of_the_recording_is_marked(page):
    assert colour_at(page, *place(page, 3, 800)) == page("themed('--bad')")
    assert colour_at(page, *place(page, 3, 900)) != colour_at(page, *place(page, 3, 700))


def test_a_narrow_dark_window(browser, path):
    browser.open(path, 360, "dark")
    assert browser("document.documentElement.scrollWidth") <= 360
    assert browser("getComputedStyle(document.body).backgroundColor") == "rgb(20, 24, 30)"
    assert colour_at(browser, *place(browser, 3, 700)) == browser("themed('--lane')")
