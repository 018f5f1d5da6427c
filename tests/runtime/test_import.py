import pytest
from support import python

import pytbbobs as tbb


def test_importing_leaves_the_heavy_modules_for_later():
    result = python("-c", "import sys, pytbbobs; print(*sys.modules)")
    heavy = {"asyncio", "importlib.metadata", "pytbbobs.flow"}
    assert "pytbbobs._core" in result.stdout and not heavy & set(result.stdout.split())


@pytest.mark.parametrize("name", tbb.__all__)
def test_any_name_can_be_the_first_that_several_threads_use(name):
    source = (
        "import threading, pytbbobs as tbb\n"
        f"names = [{name!r}, *tbb.__all__]\n"
        "threads = [threading.Thread(target=getattr, args=(tbb, name)) for name in names]\n"
        "[thread.start() for thread in threads], [thread.join() for thread in threads]\n"
        "print(tbb.TaskArena(1).execute(int), list(tbb.Pipeline('a')))"
    )
    result = python("-c", source)
    assert (result.stdout, result.stderr) == ("0 ['a']\n", "")


def test_names_are_listed_before_use_and_others_are_refused():
    source = "import pytbbobs as t; print(set(t.__all__) <= set(dir(t)), hasattr(t, 'Pipelines'))"
    assert python("-c", source).stdout == "True False\n"
