"""Scripts that end in mid-flight. `python tests/exits.py COUNT` runs that many at random."""

import random
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

from support import script

SITUATIONS = {
    "bodies": """
        node = flow.FunctionNode(g, 0, lambda _: (started.set(), time.sleep(0.002), [0] * 999))
        for number in range(5000): node.try_put(number)
    """,
    "endless source": """
        source = flow.InputNode(g, itertools.count())
        limiter = source >> flow.LimiterNode(g, 8)
        limiter >> flow.FunctionNode(g, 0, lambda _: started.set()) >> limiter.decrementer
        source.activate()
    """,
    "hooks": """
        class Slow(tbb.TaskSchedulerObserver):
            def on_scheduler_entry(self, is_worker): started.set(); time.sleep(0.002)
            def on_scheduler_exit(self, is_worker): sum(range(9999))
        Slow(arena).observe()
        def enter():
            while True: arena.execute(arena.enqueue, int)
        threading.Thread(target=enter, daemon=True).start()
    """,
    "daemon waiting": """
        g.reserve_wait()
        source = flow.InputNode(g, itertools.count())
        source >> flow.FunctionNode(g, 0, lambda _: started.set())
        source.activate()
        for timeout in (None, None, 100):
            threading.Thread(target=g.wait_for_all, args=[timeout], daemon=True).start()
    """,
    "nested groups": """
        def spread(depth):
            started.set()
            with tbb.TaskGroup() as group:
                for _ in range(2 * bool(depth)): group.run(spread, depth - 1)
        arena.enqueue(spread, 25)
    """,
    "threads starting and ending": """
        def churn():
            while True:
                tbb.TaskArena(3, 0, dedicated=True).execute(tbb.parallel_for, range(3), len)
                started.set()
        threading.Thread(target=churn, daemon=True).start()
        unused = tbb.TaskArena(dedicated=True)
    """,
    "pipeline": """
        async def pause(item): return item
        pipeline = tbb.Pipeline(itertools.count()).map(str).map(pause).batch(3).flat_map(iter)
        threading.Thread(target=pipeline.map(lambda _: started.set()).run, daemon=True).start()
        half_read = iter(tbb.Pipeline(n for n in itertools.count()).map(abs))
        next(half_read)
    """,
}
ENDINGS = {"": 0, "sys.exit(7)": 7, "raise KeyError('the script')": 1}


def check_exit(situations, ending, delay=0.0, dedicated=False):
    source = f"""
        import faulthandler, itertools
        faulthandler.dump_traceback_later(90, exit=True)  # a rare hang must leave its stacks
        control, started = tbb.GlobalControl(99), threading.Event()
        arena = tbb.TaskArena(4, dedicated={dedicated})
        g = flow.Graph(arena)
    """
    parts = [source, *(SITUATIONS[name] for name in situations)]
    result = script(
        "".join(map(textwrap.dedent, parts)) + f"started.wait(); time.sleep({delay}); {ending}"
    )
    assert result.returncode == ENDINGS[ending], result.stderr
    lines = [line for line in result.stderr.splitlines() if not line.startswith("    ")]
    assert len(lines) == (3 if "raise" in ending else 0), result.stderr


def check_random_exit(seed):
    rng = random.Random(seed)
    situations = rng.sample(sorted(SITUATIONS), rng.randint(1, 3))
    arguments = situations, rng.choice(sorted(ENDINGS)), rng.random() / 100, rng.random() < 0.5
    try:
        check_exit(*arguments)
    except Exception as failure:
        failure.add_note(f"seed {seed}: check_exit{arguments}")
        raise


if __name__ == "__main__":
    with ThreadPoolExecutor(2) as pool:
        print(len(list(pool.map(check_random_exit, range(int(sys.argv[1]))))), "clean exits")
