// Calls that are waited for together: the core of TaskGroup, the algorithms and enqueue.
#pragma once

#include "tasks/loop.hpp"

namespace pytbbobs {

class Group final : public Work {
  public:
    // The site's variables are filled in here, from the caller's.
    void run(Arena& arena, CallSite site, PythonCall call, bool enqueued, bool awaited);
    // For a new group, which runs nothing else.
    void run_loop(Arena& arena, std::unique_ptr<Loop> loop);
    using Work::uncancel;

  private:
    void before_idle() noexcept override;
    bool keeps_arenas() const override { return false; }
    template <class Submit> void start(Arena& arena, Submit submit);
    void find_thread_for_enqueued(Arena& arena);

    std::unique_ptr<Loop> loop_;
};

} // namespace pytbbobs
