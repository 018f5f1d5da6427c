#include "tasks/group.hpp"

#include "python/recursion.hpp"

namespace pytbbobs {

template <class Submit> void Group::start(Arena& arena, Submit submit) {
    note_isolation(arena, hold());
    use_arena(arena.shared_from_this());
    expect_gil_handover(ticks());
    submit();
    release();
}

// oneTBB lends no thread to an arena of several slots that are all reserved, nor to a dedicated
// one.
void Group::find_thread_for_enqueued(Arena& arena) {
    if (arena.reserved_slots == arena.concurrency && (arena.dedicated() || arena.concurrency > 1))
        use_helpers_while_busy(true);
    else if (!arena.dedicated())
        require_shared_worker();
}

void Group::run(Arena& arena, CallSite site, PythonCall call, bool enqueued, bool awaited) {
    require_running();
    require_spare_frames();
    if (enqueued)
        find_thread_for_enqueued(arena);
    site.variables = checked(PyContext_CopyCurrent());
    if (!enqueued && CallQueue::try_append(*this, arena, site.variables, call))
        return;
    // An isolated wait never looks at the arena's queue.
    const ThreadContext& thread = ThreadContext::here();
    bool isolated = thread.is_in(arena.observer()) && thread.isolation() != no_isolation;
    start(arena, [&] {
        CallQueue::start(*this, arena, std::move(site), std::move(call),
                         enqueued && !(isolated && awaited));
    });
}

void Group::run_range(Arena& arena, CallSite site, Ref callable, std::size_t size,
                      std::size_t grain) {
    require_running();
    require_spare_frames();
    site.variables = checked(PyContext_CopyCurrent());
    // The last task to finish with it may not be attached.
    std::shared_ptr<RangeCall> call(new RangeCall{std::move(site), std::move(callable)},
                                    [](RangeCall* finished) {
                                        if (Attached python; python)
                                            delete finished;
                                    });
    start(arena, [&] { spawn_range(arena, std::move(call), {0, size, grain}); });
}

void Group::spawn_range(Arena& arena, std::shared_ptr<RangeCall> call,
                        tbb::blocked_range<std::size_t> range) {
    spawn(*this, arena, [this, &arena, task = std::move(call), range](LazyAttach& python) mutable {
        while (range.is_divisible() && !cancelled())
            spawn_range(arena, task, {range, tbb::split()});
        if (attach(python)) {
            ContextScope scope;
            if (Ref bounds = Ref::steal(Py_BuildValue("nn", range.begin(), range.end())))
                PythonCall(task->callable.get(), bounds.get(), nullptr)
                    .run(*this, task->site, scope);
            else
                task->site.fail(*this, task->callable.get());
        }
        task.reset();
    });
}

} // namespace pytbbobs
