"""Refuses to start work once gevent has replaced Python's threads with greenlets."""

import sys


def refuse() -> None:
    """A greenlet cannot run while its thread waits in oneTBB, so waiting for one would hang."""
    monkey = sys.modules.get("gevent.monkey")
    if monkey and any(map(monkey.is_module_patched, ("threading", "_thread"))):
        raise RuntimeError(
            "gevent has monkey-patched threading, and pytbbobs needs real threads and locks: "
            "patch with gevent.monkey.patch_all(thread=False), or do this work in another process"
        )
