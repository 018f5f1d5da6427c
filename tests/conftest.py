import gc
import signal

import pytest

import pytbbobs as tbb
from pytbbobs import flow

# A shell starts a background job with Ctrl-C ignored, which the tests' children would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True, scope="module")
def collect_garbage():
    """So that what one module leaves behind is not reported in the next."""
    yield
    gc.collect()


@pytest.fixture
def ending_dedicated_arenas():
    """Those that garbage still holds would count against the next test's GlobalControl."""
    yield
    gc.collect()


@pytest.fixture
def threads():
    """Eight threads, however many CPUs there are."""
    with tbb.GlobalControl(max_allowed_parallelism=8):
        yield


@pytest.fixture
def arena(threads):
    return tbb.TaskArena(4)


@pytest.fixture
def g(arena):
    return flow.Graph(arena)
