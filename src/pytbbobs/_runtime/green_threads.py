"""Refuses the calls that would hang or crash under gevent's monkey-patching."""

import sys


def refuse() -> None:
    """For new work. A thread that is really a greenlet cannot run while we wait for it."""
    monkey = sys.modules.get("gevent.monkey")
    if monkey and any(map(monkey.is_module_patched, ("threading", "_thread"))):
        raise RuntimeError(
            "gevent has monkey-patched threading, and pytbbobs needs real threads and locks: "
            "patch with gevent.monkey.patch_all(thread=False), or do this work in another process"
        )
    refuse_in_greenlet()


def refuse_in_greenlet() -> None:
    """For calls that run bodies. Greenlets share one C stack, and oneTBB keeps pointers into it."""
    if "gevent.monkey" not in sys.modules:
        return
    gevent = sys.modules["gevent"]
    if isinstance(gevent.getcurrent(), gevent.Greenlet) and gevent.monkey.is_anything_patched():
        raise RuntimeError(
            "pytbbobs cannot run in a gevent greenlet, since a body that sleeps or does I/O would "
            "switch greenlets inside oneTBB: call it through gevent.get_hub().threadpool.apply()"
        )
