"""A real debugpy session, driven over the Debug Adapter Protocol as an editor does."""

import itertools
import json
import subprocess
import sys
import threading

from support import PATIENCE

# The main thread only ever waits outside the arena, so every body runs on a native thread.
PROGRAM = """import threading
import pytbbobs as tbb
from pytbbobs import flow

done = threading.Semaphore(0)

class Observer(tbb.TaskSchedulerObserver):
    def on_first_entry(self, is_worker):
        done.release()  # stop

def in_group():
    done.release()  # stop

def in_graph(message):
    done.release()  # stop

def in_pipeline(item):
    return item  # stop

def in_executor():
    return 1  # stop

control = tbb.GlobalControl(2)  # on one CPU, `run` would otherwise need a waiter
arena = tbb.TaskArena(1, 0)
with Observer(arena):
    arena.enqueue(int)
    done.acquire()
tbb.TaskGroup(arena).run(in_group)
done.acquire()
flow.FunctionNode(flow.Graph(arena), 1, in_graph).try_put(1)
done.acquire()
tbb.Pipeline([1]).map(in_pipeline, concurrency=2).run()
tbb.ArenaExecutor(1).submit(in_executor).result()
"""


class Editor:
    def __init__(self, adapter):
        self.adapter, self.numbers = adapter, itertools.count(1)

    def request(self, command, **arguments):
        message = {"seq": next(self.numbers), "type": "request", "command": command}
        body = json.dumps({**message, "arguments": arguments}).encode()
        self.adapter.stdin.write(b"Content-Length: %d\r\n\r\n%b" % (len(body), body))
        self.adapter.stdin.flush()

    def messages(self):
        """The name and body of each event and response."""
        while header := self.adapter.stdout.readline():
            self.adapter.stdout.readline()
            message = json.loads(self.adapter.stdout.read(int(header.partition(b":")[2])))
            yield message.get("event") or message["command"], message.get("body")


def test_a_breakpoint_stops_in_every_kind_of_body(tmp_path):
    program = tmp_path / "program.py"
    program.write_text(PROGRAM)
    lines = [{"line": n} for n, line in enumerate(PROGRAM.splitlines(), 1) if "# stop" in line]
    stops, errors, thread = [], "", None
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-m", "debugpy.adapter"], **pipes) as adapter:
        watchdog = threading.Timer(2 * PATIENCE, adapter.kill)
        watchdog.start()
        editor = Editor(adapter)
        editor.request("initialize", adapterID="pytbbobs")
        editor.request("launch", program=str(program), console="internalConsole")
        for name, body in editor.messages():
            if name == "initialized":
                editor.request("setBreakpoints", source={"path": str(program)}, breakpoints=lines)
                editor.request("configurationDone")
            elif name == "stopped":
                thread = body["threadId"]
                editor.request("stackTrace", threadId=thread)
            elif name == "stackTrace":
                stops.append(body["stackFrames"][0]["name"].rpartition(".")[2])
                editor.request("continue", threadId=thread)
            elif name == "output" and body["category"] == "stderr":
                errors += body["output"]
            elif name == "terminated":
                editor.request("disconnect")
            elif name == "disconnect":
                break
        watchdog.cancel()
    assert stops == ["on_first_entry", "in_group", "in_graph", "in_pipeline", "in_executor"], errors
    assert name == "disconnect" and "settrace" not in errors
