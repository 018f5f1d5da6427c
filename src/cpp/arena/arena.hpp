// One initialised tbb::task_arena, and the ways of entering it.
// It lasts while anything uses it, so terminate() is always safe.
#pragma once

#include "arena/arena_observer.hpp"
#include "arena/global_control.hpp"
#include "arena/helper_threads.hpp"

#include <oneapi/tbb/task_arena.h>

namespace pytbbobs {

struct ArenaSettings {
    tbb::task_arena::constraints constraints; // checked, with an explicit concurrency
    int reserved_slots;
    tbb::task_arena::priority priority;
    bool fast_leave;
    bool pinned;
};

class Arena : public std::enable_shared_from_this<Arena> {
  public:
    explicit Arena(const ArenaSettings& settings);
    // The calling thread's implicit arena.
    Arena();
    ~Arena();

    Ref execute(PyObject* callable, PyObject* args, PyObject* kwargs);

    void start_phase();
    void end_phase(bool fast_leave);

    // Runs `call` in the arena on this thread, keeping `isolation`. False if no slot was free.
    // Blocks, so the thread is detached.
    template <class Call> bool try_execute(IsolationTag isolation, Call&& call) {
        ThreadContext& thread = ThreadContext::here();
        if (!thread.is_in(*observer_) && observer_->threads_inside() >= slots)
            return false;
        const Frame* frame = thread.frame;
        bool entered = false;
        enter(thread, [&] {
            if (!thread.is_current_at(frame))
                return;
            entered = true;
            isolated(isolation, call);
        });
        return entered;
    }

    // Refuses an entry that could never get a slot, because every one is held by a thread that
    // went on into another arena and now wants to come back in.
    class ReentryCheck {
      public:
        explicit ReentryCheck(Arena& arena);
        ~ReentryCheck() { entered(); }
        ReentryCheck(const ReentryCheck&) = delete;
        void entered() noexcept;

      private:
        Arena& arena_;
        int held_ = 0;
    };

    // Raises if this thread's own slots leave none for another thread to run the work in.
    void require_free_slot();
    void require_outside_hooks() const;

    // Says that a task is coming, to the waiters that have stopped looking for one.
    void advertise_new_work() noexcept {
        if (sleeping_waiters.empty())
            return;
        ++advertisements;
        sleeping_waiters.wake();
    }

    bool has_workers() const { return concurrency > reserved_slots && thread_limit() > 1; }
    ArenaObserver& observer() const { return *observer_; }
    tbb::task_arena& native() { return native_; }

  private:
    template <class Call> void enter(ThreadContext& thread, Call&& call) {
        if (thread.is_in(*observer_))
            return native_.execute(call);
        advertise_new_work(); // a full arena makes a task of the call
        change_depth(thread, +1);
        native_.execute(call);
        change_depth(thread, -1);
    }
    static void change_depth(ThreadContext& thread, int step) {
        std::lock_guard lock(thread.nesting->mutex);
        thread.nesting->depth += step;
    }

    tbb::task_arena native_;
    ArenaObserver* observer_;
    std::atomic<int> reentering_slots_{0};

  public:
    const int concurrency;
    const int reserved_slots;
    const int slots; // oneTBB gives an arena with a reserved slot at least two
    const bool implicit;
    HelperThreads helpers{*this};
    std::atomic<int> stalled_waiters{0}; // isolated waits that find nothing they may run
    WaitList sleeping_waiters;
    std::atomic<unsigned> advertisements{0};
};

// Calls `callable` in a new isolated region.
Ref isolate(Ref callable);

// The Python object of the arena that this thread is in, if there is one yet.
Ref current_arena();

} // namespace pytbbobs
