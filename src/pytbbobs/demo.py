"""Parallel gzip: a flow graph in a constrained arena, with an observer that pins each thread."""

import collections
import gzip
import itertools
import os
import sysconfig
import tempfile
import threading
import time
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import pytbbobs as tbb
from pytbbobs import flow
from pytbbobs._runtime import formatting
from pytbbobs._runtime.files import atomic_file
from pytbbobs._runtime.progress import Progress

BLOCK_SIZE = 256 * 1024


class Pin(tbb.TaskSchedulerObserver):
    """Gives each slot a CPU of its own."""

    def __init__(self, arena: tbb.TaskArena) -> None:
        super().__init__(arena)
        self.cpus, self.local = sorted(arena.cpus), threading.local()
        self.log: list[tuple[object, ...]] = []

    def on_scheduler_entry(self, is_worker: bool) -> None:
        vars(self.local).setdefault("masks", []).append(os.sched_getaffinity(0))
        slot = tbb.this_task_arena.current_thread_index() or 0
        cpu = self.cpus[slot % len(self.cpus)]
        os.sched_setaffinity(0, {cpu})
        name = f"{'worker' if is_worker else 'caller'} {threading.get_native_id()}"
        self.local.place = (name, slot, cpu)
        self.log.append((*self.local.place, "entry"))

    def on_scheduler_exit(self, is_worker: bool) -> None:
        os.sched_setaffinity(0, self.local.masks.pop())
        self.log.append((*self.local.place, "exit"))

    def table(self) -> str:
        counts = collections.Counter(self.log)
        rows = [
            [*map(str, (*place, counts[*place, "entry"], counts[*place, "exit"]))]
            for place in dict.fromkeys(event[:3] for event in counts)
        ]
        return formatting.table(["thread", "slot", "CPU", "entries", "exits"], rows)


def compress(block: bytes) -> bytes:
    """A whole gzip member. Members written one after another are a valid gzip file."""
    return gzip.compress(block, compresslevel=6, mtime=0)


def gzip_in_parallel(blocks: Iterable[bytes], output: BinaryIO, arena: tbb.TaskArena) -> None:
    with flow.Graph(arena) as g:
        read = flow.InputNode(g, enumerate(blocks), name="read")
        limit = flow.LimiterNode[tuple[int, bytes]](g, 4 * arena.max_concurrency())
        pack = flow.FunctionNode[tuple[int, bytes], tuple[int, bytes]](
            g, flow.unlimited, lambda job: (job[0], compress(job[1])), name="compress"
        )
        order = flow.SequencerNode[tuple[int, bytes]](g, key=lambda job: job[0])
        write = flow.FunctionNode[tuple[int, bytes], int](
            g, flow.serial, lambda job: output.write(job[1]), name="write"
        )
        read >> limit >> pack >> order >> write >> limit.decrementer
        read.activate()


class Source:
    """Reads files in blocks, and keeps what the round trip is checked against."""

    def __init__(self, paths: list[Path]) -> None:
        self.paths = paths
        self.size = self.checksum = 0

    def __iter__(self) -> Iterator[bytes]:
        block = b""
        with Progress(sum(path.stat().st_size for path in self.paths) / 1e6, "MB") as progress:
            for path in self.paths:
                with path.open("rb") as file:
                    while data := file.read(BLOCK_SIZE - len(block)):
                        self.size += len(data)
                        self.checksum = zlib.crc32(data, self.checksum)
                        progress.advance(len(data) / 1e6)
                        if len(block := block + data) == BLOCK_SIZE:
                            yield block
                            block = b""
        if block or not self.size:
            yield block


def standard_library() -> list[Path]:
    paths = Path(sysconfig.get_path("stdlib")).rglob("*.py")
    return sorted(path for path in paths if "site-packages" not in path.parts and path.is_file())


def unpacked(file: BinaryIO) -> Iterator[bytes]:
    file.seek(0)
    with gzip.open(file) as reader:
        while block := reader.read(BLOCK_SIZE):
            yield block


def check_round_trip(file: BinaryIO, source: Source, stride: int) -> tuple[int, float]:
    """Also times one thread on every `stride`-th block, and returns those bytes and seconds."""
    size = checksum = sampled = 0
    seconds = 0.0
    with Progress(source.size / 1e6, "MB checked") as progress:
        for block, turn in zip(unpacked(file), itertools.cycle(range(stride))):
            size, checksum = size + len(block), zlib.crc32(block, checksum)
            progress.advance(len(block) / 1e6)
            if turn == 0:
                start = time.perf_counter()
                compress(block)
                sampled, seconds = sampled + len(block), seconds + time.perf_counter() - start
    if (size, checksum) != (source.size, source.checksum):
        raise OSError("the output does not decompress to the input")
    return sampled, seconds


def main(path: Path | None, out: Path | None) -> None:
    if path and out and out.exists() and path.samefile(out):
        raise OSError(f"{path} is both the input and the output")
    source = Source([path] if path else standard_library())
    arena = tbb.TaskArena(tbb.Constraints(numa_id=max(tbb.info.numa_nodes()[0], 0)))
    with atomic_file(out) if out else tempfile.TemporaryFile() as output:
        with Pin(arena) as pin:
            start = time.perf_counter()
            gzip_in_parallel(source, output, arena)
            seconds = time.perf_counter() - start
        packed = output.tell()
        sampled, alone = check_round_trip(output, source, 1 + source.size // 64_000_000)

    print(f"{path or 'The standard library'}: {source.size:,} bytes to {packed:,}; round trip OK")
    print(pin.table())
    if sampled:
        rate, single = source.size / seconds / 1e6, sampled / alone / 1e6
        print(f"{rate:.1f} MB/s against {single:.1f} MB/s on one thread: {rate / single:.2f}x")
