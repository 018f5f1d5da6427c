#include "tasks/group.hpp"

#include "python/context_vars.hpp"
#include "trace/recorder.hpp"

namespace pytbbobs {
namespace {

// The last task to finish with a call may not be attached.
std::shared_ptr<Group::Call> share(Group::Call call) {
    return {new Group::Call(std::move(call)), [](Group::Call* finished) {
                if (Attached python; python)
                    delete finished;
            }};
}

} // namespace

template <class Submit> void Group::start(Arena& arena, Call& call, Submit submit) {
    require_running();
    call.variables = checked(PyContext_CopyCurrent());
    note_isolation(arena, hold());
    use_arena(arena.shared_from_this());
    expect_gil_handover(ticks());
    submit(share(std::move(call)));
    release();
}

void Group::invoke(const Call& task, PyObject* args) {
    if (cancelled())
        return;
    Ticks start = trace::active() ? ticks() : 0;
    ContextScope scope;
    if (!args || !scope.enter(task.variables.get()) ||
        !apply(task.callable.get(), args, task.kwargs.get())) {
        Ref exception = take_exception();
        keep_if_interrupt(exception);
        if (!stopped() && !call(task.on_failure.get(), exception.get())) {
            cancel();
            report(take_exception(), task.callable.get());
        }
    }
    if (start) {
        const OccupiedSlot& slot = *ThreadContext::here().slot;
        trace::record(
            {.start = start, .end = ticks(), .arena = slot.observer->id, .slot = slot.index});
    }
}

// oneTBB lends no thread to an arena of several slots that are all reserved, nor to a dedicated
// one.
void Group::find_thread_for_enqueued(Arena& arena) {
    if (arena.reserved_slots == arena.concurrency && (arena.dedicated() || arena.concurrency > 1))
        use_helpers_while_busy(true);
    else if (!arena.dedicated())
        require_shared_worker();
}

void Group::run(Arena& arena, Call call, bool enqueued, bool awaited) {
    require_running();
    if (enqueued)
        find_thread_for_enqueued(arena);
    start(arena, call, [&](std::shared_ptr<Call> shared) {
        auto body = [this, task = std::move(shared)](LazyAttach& python) mutable {
            if (attach(python))
                invoke(*task, task->args.get());
            task.reset();
        };
        // An isolated wait never looks at the arena's queue.
        bool isolated = ThreadContext::here().is_in(arena.observer()) &&
                        ThreadContext::here().isolation() != no_isolation;
        if (enqueued && !(isolated && awaited))
            enqueue(*this, arena, std::move(body));
        else
            spawn(*this, arena, std::move(body));
    });
}

void Group::run_range(Arena& arena, Call call, std::size_t size, std::size_t grain) {
    start(arena, call, [&](std::shared_ptr<Call> shared) {
        spawn_range(arena, std::move(shared), {0, size, grain});
    });
}

void Group::spawn_range(Arena& arena, std::shared_ptr<Call> call,
                        tbb::blocked_range<std::size_t> range) {
    spawn(*this, arena, [this, &arena, task = std::move(call), range](LazyAttach& python) mutable {
        while (range.is_divisible() && !cancelled())
            spawn_range(arena, task, {range, tbb::split()});
        if (attach(python)) {
            Ref bounds = Ref::steal(Py_BuildValue("nn", range.begin(), range.end()));
            invoke(*task, bounds.get());
        }
        task.reset();
    });
}

} // namespace pytbbobs
