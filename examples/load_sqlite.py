"""Loads gzipped JSON lines into SQLite in their order, and sets the bad ones aside.

python load_sqlite.py EVENTS.jsonl.gz OUT.db, where each line is like {"name": "a", "value": 1.5}.
Nothing is committed unless the whole file could be read.
"""

import argparse
import gzip
import json
import sqlite3
from collections.abc import Iterator

import pytbbobs as tbb

Lines = tuple[int, list[bytes]]  # the first one's number, and the lines
Rows = tuple[list[tuple[int, str, float]], list[tuple[int, bytes, str]]]


def read(path: str) -> Iterator[Lines]:
    """Many lines in each item, since one takes less time to parse than to pass between threads."""
    with gzip.open(path) as file:
        number = 1
        while lines := file.readlines(2**18):
            yield number, lines
            number += len(lines)


def parse(chunk: Lines) -> Rows:
    good, bad = [], []
    for number, line in enumerate(chunk[1], chunk[0]):
        try:
            event = json.loads(line)
            good.append((number, event["name"].encode().decode(), float(event["value"])))
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError) as error:
            if line.strip():
                bad.append((number, line, repr(error)))
    return good, bad


def connect(path: str) -> sqlite3.Connection:
    connection = sqlite3.connect(path)
    connection.execute("create table if not exists events (line, name, value)")
    connection.execute("create table if not exists rejected (line, text, reason)")
    return connection


def write(connection: sqlite3.Connection, rows: Rows) -> tuple[int, int]:
    connection.executemany("insert into events values (?, ?, ?)", rows[0])
    connection.executemany("insert into rejected values (?, ?, ?)", rows[1])
    return len(rows[0]), len(rows[1])


def load(source: str, database: str) -> list[tuple[int, int]]:
    pipeline = tbb.Pipeline(read(source)).map(parse)
    return list(pipeline.map(write, in_order=True, setup=lambda: connect(database)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("database")
    counts = load(**vars(parser.parse_args()))
    print(f"{sum(good for good, _ in counts)} rows, {sum(bad for _, bad in counts)} set aside")
