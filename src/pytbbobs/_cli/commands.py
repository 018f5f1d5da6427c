"""The command line: info, demo, trace and report."""

import argparse
import os
import runpy
import signal
import sys
from collections.abc import Callable
from pathlib import Path

import pytbbobs as tbb
from pytbbobs import demo
from pytbbobs._runtime import formatting, process


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m pytbbobs", description=tbb.__doc__)
    parser.add_argument("--version", action="version", version=tbb.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="show versions, libraries, topology and limits")

    command = commands.add_parser("demo", help="gzip a file in parallel")
    command.add_argument("file", nargs="?", type=Path, help="default: Python's own sources")
    command.add_argument("-o", "--out", type=Path, help="where to keep the result")

    command = commands.add_parser("trace", help="run a script and record what its threads did")
    command.add_argument("-o", "--out", type=Path, default="run.json", help="default: run.json")
    command.add_argument("--max-events", type=int, default=1_000_000, help="default: 1000000")
    command.add_argument("script", nargs=argparse.PARSER, help="the script and its arguments")

    command = commands.add_parser("report", help="explain a recorded trace")
    command.add_argument("trace", type=Path)
    command.add_argument("--html", type=Path, help="also write a page with the timeline")
    return parser


def _or_one_line(action: Callable[[], object]) -> None:
    try:
        action()
    except (OSError, ValueError, ImportError) as error:
        named = isinstance(error, OSError) and error.filename
        cause = (
            f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and named else error
        )
        sys.exit(f"pytbbobs: {formatting.printable(str(cause))}")
    except KeyboardInterrupt:
        print("pytbbobs: interrupted", file=sys.stderr)
        sys.exit(128 + signal.SIGINT)


def _print_topology() -> None:
    try:
        print(tbb.info.topology())
    except (ImportError, OSError) as error:  # the rest is still worth having
        print(error)


def _report(path: Path, page: Path | None) -> None:
    trace = tbb.Trace.load(path)
    if page and page.exists() and page.samefile(path):
        raise ValueError(f"{path} is both the trace and the page")
    print(trace.summary())
    if page:
        trace.save_html(page)


def _start_trace(script: Path, out: Path, max_events: int) -> None:
    script.open("rb").close()
    if out.exists() and out.samefile(script):
        raise ValueError(f"{script} is both the script and the output")
    trace = tbb.trace(out, max_events=max_events).__enter__()

    def finish() -> None:
        trace.__exit__()

    # Last of all, so that the script's threads and executors have finished.
    process.before_exit.insert(0, finish)


def main() -> None:
    options = _parser().parse_args()
    if options.command == "info":
        print(tbb.diagnostics(), end="\n\n")
        _print_topology()
    elif options.command == "demo":
        signal.signal(
            signal.SIGTERM, signal.default_int_handler
        )  # so that no partial file arena_spans
        _or_one_line(lambda: demo.main(options.file, options.out))
    elif options.command == "report":
        _or_one_line(lambda: _report(options.trace, options.html))
    else:
        script = options.script[0]
        _or_one_line(lambda: _start_trace(Path(script), options.out, options.max_events))
        sys.argv = options.script
        sys.path[0] = os.path.dirname(os.path.realpath(script))
        runpy.run_path(script, run_name="__main__")
