"""Output in a real kernel goes to the cell that runs the work, and not the one that built it."""

import os
import tempfile

from support import PATIENCE, own_process

BUILD = """
import contextvars, sys
import pytbbobs as tbb
from pytbbobs import flow

mine = contextvars.ContextVar("mine")
mine.set("kept")

def show(text):
    print(text, mine.get(), flush=True)
    print("error", file=sys.stderr, flush=True)
    display(len(text))

def source():
    print("source", flush=True)
    yield "stage"

g = flow.Graph(tbb.TaskArena(1, 0))
node = flow.FunctionNode(g, 1, show)
pipeline = tbb.Pipeline(source()).map(show)
mine.set("changed");
"""
CELLS = {
    BUILD: "",
    "node.try_put('a'); g.wait_for_all()": "a kept error 1",
    "node.try_put('bb'); g.wait_for_all(30)": "bb kept error 2",
    "pipeline.run()": "source stage kept error 5",
    "tbb.ArenaExecutor(1).submit(show, 'task').result()": "task changed error 4",
}


@own_process
def test_print_and_display_land_in_the_feeding_cell():
    os.environ["PYTHONTZPATH"] = ""  # some conda builds' own default gives a warning
    from jupyter_client import KernelManager

    def record(message):
        content = message["content"]
        assert message["msg_type"] != "error", content
        words.extend(content.get("text", content.get("data", {}).get("text/plain", "")).split())

    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(IPYTHONDIR=folder, JUPYTER_DATA_DIR=folder)
        manager = KernelManager(transport="ipc", ip=f"{folder}/kernel")
        manager.start_kernel()
        client = manager.client()
        try:
            client.start_channels()
            client.wait_for_ready(PATIENCE)
            for cell, expected in CELLS.items():
                words = []
                client.execute_interactive(cell, timeout=PATIENCE, output_hook=record)
                assert words == expected.split()
        finally:
            client.stop_channels()
            manager.shutdown_kernel(now=True)
