// Hands oneTBB a task that counts towards some Work.
#pragma once

#include "scheduler/work.hpp"

namespace pytbbobs {

// Filled by a task that needs Python. The thread stays attached until the task has been counted
// off, which saves the last task a second wait for the GIL.
using LazyAttach = std::optional<Attached>;

inline bool attach(LazyAttach& python) {
    if (!python)
        python.emplace();
    return static_cast<bool>(*python);
}

namespace detail {

namespace d1 = tbb::detail::d1;

template <class Body> class WorkTask final : public d1::task {
  public:
    WorkTask(d1::small_object_allocator& allocator, Work& work, Region region, Body body)
        : allocator_(allocator), work_(work), region_(region), body_(std::move(body)) {}

    d1::task* execute(d1::execution_data& data) override {
        Work& work = work_;
        LazyAttach python;
        if (!stopped()) {
            Frame frame(Frame::Kind::task, region_, &work);
            ++frame.seat.tasks_run;
            Watch::catch_up(frame.seat);
            shielded([&] { body_(python); });
        }
        if (!forked()) {
            allocator_.delete_object(this, data);
            work.release();
        }
        return nullptr;
    }
    d1::task* cancel(d1::execution_data& data) override { return execute(data); }

  private:
    d1::small_object_allocator allocator_;
    Work& work_;
    const Region region_;
    Body body_;
};

template <class Body> d1::task& make_task(Work& work, Arena& arena, Region region, Body body) {
    set_threads_started(true);
    work.hold();
    arena.stir();
    d1::small_object_allocator allocator;
    return *allocator.new_object<WorkTask<Body>>(allocator, work, region, std::move(body));
}

} // namespace detail

// Into this thread's own pool if it is in the arena, else into the arena's queue.
template <class Body> void spawn(Work& work, Arena& arena, Body body) {
    Seat& seat = Seat::here();
    bool inside = seat.is_in(arena.watch());
    Region region = inside ? seat.region() : no_region;
    submit(detail::make_task(work, arena, region, std::move(body)), arena.native(), task_context(),
           false);
    if (!inside || arena.concurrency == 1)
        return;
    // oneTBB lets a spawn miss a worker that is just falling asleep, trusting the spawner to get
    // to the task. A spawner that blocks never does, so announce it again after a fence.
    std::atomic_thread_fence(std::memory_order_seq_cst);
    submit(detail::make_task(work, arena, region, [](LazyAttach&) {}), arena.native(),
           task_context(), false);
}

// Behind the arena's other work, without the extra thread that enqueue() would bring in.
template <class Body> void requeue(Work& work, Arena& arena, Body body) {
    if (Seat::here().region() != no_region)
        return spawn(work, arena, std::move(body)); // an isolated wait never looks at the queue
    auto& task = detail::make_task(work, arena, no_region, std::move(body));
    if (arena.has_workers())
        return tbb::detail::r1::enqueue(task, task_context(), &arena.native());
    // Only a thread outside the arena submits to its queue.
    tbb::task_arena(1).execute([&] { submit(task, arena.native(), task_context(), false); });
}

// Behind the arena's other work. oneTBB lends a thread for it if the arena has no worker.
template <class Body> void enqueue(Work& work, Arena& arena, Body body) {
    tbb::detail::r1::enqueue(detail::make_task(work, arena, no_region, std::move(body)),
                             task_context(), &arena.native());
}

} // namespace pytbbobs
