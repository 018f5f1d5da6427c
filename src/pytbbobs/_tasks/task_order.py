"""Which of a group's deferred tasks wait for which. The group's lock guards everything here."""

from collections.abc import Callable, Iterator


class OrderedTask:
    """It holds nothing of the user's, since its edges make cycles."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.submitted = self.finished = False
        # Dicts keep their order. An edge goes when its predecessor has finished.
        self.predecessors: dict[OrderedTask, None] = {}
        self.successors: dict[OrderedTask, None] = {}

    def precede(self, after: "OrderedTask") -> None:
        if after.submitted:
            raise RuntimeError(
                f"the task {after.name} has been run already: set its order before group.run()"
            )
        # Either search alone finds a cycle, so the one that ends first bounds the cost.
        later = _reach(after, lambda task: task.successors)
        earlier = _reach(self, lambda task: task.predecessors)
        if any(a is self or b is after for a, b in zip(later, earlier, strict=False)):
            raise ValueError(
                f"running {self.name} before {after.name} would make a cycle, in which no task "
                "could start"
            )
        if not self.finished:
            self.successors[after] = after.predecessors[self] = None

    def finish(self) -> list["OrderedTask"]:
        """Returns the successors that now wait for nothing."""
        self.finished = True
        successors, self.successors = self.successors, {}
        for task in successors:
            del task.predecessors[self]
        return [task for task in successors if not task.predecessors]

    def never_starts(self) -> RuntimeError:
        """For a task that still has predecessors when its group is idle."""
        earlier = _reach(self, lambda task: task.predecessors)
        cause = next(task for task in earlier if not task.predecessors)
        reason = "failed or was skipped" if cause.submitted else "was not passed to group.run()"
        return RuntimeError(
            f"the task {self.name} can never start: it comes after {cause.name}, which {reason} "
            "before this wait"
        )


def _reach(
    start: OrderedTask, neighbours: Callable[[OrderedTask], dict[OrderedTask, None]]
) -> Iterator[OrderedTask]:
    """Each step is brief, however many neighbours a task has."""
    seen, stack = {start}, [iter(neighbours(start))]
    yield start
    while stack:
        if (task := next(stack[-1], None)) is None:
            stack.pop()
        elif task not in seen:
            seen.add(task)
            stack.append(iter(neighbours(task)))
            yield task
