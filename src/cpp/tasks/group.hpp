// Python calls that are waited for together: the core of TaskGroup, parallel_for and enqueue.
#pragma once

#include "tasks/task.hpp"

#include <oneapi/tbb/blocked_range.h>

namespace pytbbobs {

class Group final : public Work {
  public:
    struct Call {
        Ref arena_owner; // released last, since an argument's __del__ may use the arena
        Ref callable, args, kwargs;
        Ref on_failure; // takes the exception; it also keeps the group's Python objects alive
        Ref variables;
    };

    void run(Arena& arena, Call call, bool enqueued, bool awaited);
    // Calls `call.callable(begin, end)` on parts of [0, size) no larger than `grain`.
    void run_range(Arena& arena, Call call, std::size_t size, std::size_t grain);
    using Work::uncancel;

  private:
    bool keeps_arenas() const override { return false; }
    template <class Submit> void start(Arena& arena, Call& call, Submit submit);
    void find_thread_for_enqueued(Arena& arena);
    void invoke(const Call& call, PyObject* args);
    void spawn_range(Arena& arena, std::shared_ptr<Call> call,
                     tbb::blocked_range<std::size_t> range);
};

} // namespace pytbbobs
