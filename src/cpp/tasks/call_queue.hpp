// Calls that one thread has started in a row, in the same group, arena and context.
//
// A oneTBB task for each would pass the GIL to and fro, which costs several times a brief call. So
// a task takes one call after another, and others are pending while any is left, so that a call
// that blocks holds up no other. As in oneTBB, the thread that started them takes the latest, and
// thieves take the oldest.
#pragma once

#include "python/context_vars.hpp"
#include "tasks/task.hpp"

#include <oneapi/tbb/spin_mutex.h>

#include <array>
#include <deque>

namespace pytbbobs {

// What a group's calls share.
struct CallSite {
    Ref arena_owner; // released last, since an argument's __del__ may use the arena
    Ref on_failure;  // takes the exception; it also keeps the group's Python objects alive
    Ref variables;

    // Hands the pending exception to `on_failure`.
    void fail(Work& work, PyObject* callable) const;
};

class PythonCall {
  public:
    PythonCall() = default;
    // `kwargs` may be null.
    PythonCall(PyObject* callable, PyObject* args, PyObject* kwargs);
    explicit operator bool() const { return static_cast<bool>(callable_); }
    // In a copy of the site's context, unless the work has been cancelled.
    void run(Work& work, const CallSite& site, ContextScope& scope) const;

  private:
    Ref invoke() const;

    Ref callable_;
    // A few are kept outside their tuple. On free-threaded Python, an object is slow to free on
    // another thread than the one that made it.
    std::array<Ref, 3> arguments_;
    Ref args_, kwargs_;
};

class CallQueue : public std::enable_shared_from_this<CallQueue> {
  public:
    CallQueue(Work& work, Arena& arena, CallSite site);

    // Adds the call to this thread's latest queue, if that is alike and has not been finished.
    static bool try_append(Work& work, Arena& arena, const Ref& variables, PythonCall& call);
    // The work is held. An enqueued call keeps its own place in the arena's queue.
    static void start(Work& work, Arena& arena, CallSite site, PythonCall call, bool enqueued);

  private:
    auto task();
    void run_calls();
    PythonCall take(bool starting);
    void leave();

    Work& work_;
    Arena& arena_;
    const ThreadContext* const owner_; // null if it was outside the arena
    const IsolationTag isolation_;
    const PyObject* const mapping_;
    CallSite site_; // until the last task has left

    tbb::spin_mutex mutex_; // guards the rest
    std::deque<PythonCall> calls_;
    std::atomic<std::size_t> size_{0};
    std::size_t pending_tasks_ = 0, running_tasks_ = 0;
};

} // namespace pytbbobs
