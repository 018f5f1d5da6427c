// Python calls that are waited for together: the core of TaskGroup, parallel_for and enqueue.
#pragma once

#include "tasks/call_queue.hpp"

#include <oneapi/tbb/blocked_range.h>

namespace pytbbobs {

class Group final : public Work {
  public:
    // The site's variables are filled in here, from the caller's.
    void run(Arena& arena, CallSite site, PythonCall call, bool enqueued, bool awaited);
    // Calls `callable(begin, end)` on parts of [0, size) no larger than `grain`.
    void run_range(Arena& arena, CallSite site, Ref callable, std::size_t size, std::size_t grain);
    using Work::uncancel;

  private:
    struct RangeCall {
        CallSite site;
        Ref callable;
    };

    bool keeps_arenas() const override { return false; }
    template <class Submit> void start(Arena& arena, Submit submit);
    void find_thread_for_enqueued(Arena& arena);
    void spawn_range(Arena& arena, std::shared_ptr<RangeCall> call,
                     tbb::blocked_range<std::size_t> range);
};

} // namespace pytbbobs
