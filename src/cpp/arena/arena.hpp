// One initialised tbb::task_arena. It lasts while anything uses it, so terminate() is always safe.
#pragma once

#include "scheduler/stand_in.hpp"
#include "scheduler/watch.hpp"

#include <oneapi/tbb/task_arena.h>

namespace pytbbobs {

struct ArenaSettings {
    tbb::task_arena::constraints constraints; // checked, with an explicit concurrency
    int reserved_slots;
    tbb::task_arena::priority priority;
    bool fast_leave;
    bool pinned;
};

int thread_limit();
Region new_region();

template <class Call> void isolated(Region region, Call&& call) {
    if (region == no_region)
        return call();
    tbb::detail::d1::task_arena_function<Call, void> function(call);
    tbb::detail::r1::isolate_within_arena(function, region);
}

class Arena : public std::enable_shared_from_this<Arena> {
  public:
    explicit Arena(const ArenaSettings& settings);
    // The calling thread's implicit arena.
    Arena();
    ~Arena();

    Ref execute(PyObject* callable, PyObject* args, PyObject* kwargs);

    // Runs `call` in the arena on this thread, keeping `region`. False if no slot was free.
    // Blocks, so the thread is detached.
    template <class Call> bool sit(Region region, Call&& call) {
        Seat& seat = Seat::here();
        if (!seat.is_in(*watch_) && watch_->threads_inside() >= slots)
            return false;
        const Frame* frame = seat.frame;
        bool seated = false;
        enter(seat, [&] {
            if (!is_still_at(seat, frame))
                return;
            seated = true;
            isolated(region, call);
        });
        return seated;
    }

    // Refuses an entry that could never get a slot, because every one is held by a thread that
    // went on into another arena and now wants to come back in.
    class Admission {
      public:
        explicit Admission(Arena& arena);
        ~Admission() { arrived(); }
        Admission(const Admission&) = delete;
        void arrived() noexcept;

      private:
        Arena& arena_;
        int held_ = 0;
    };

    // Raises if this thread's own slots leave none for another thread to run the work in.
    void require_spare_slot();
    void require_outside_hooks() const;

    // Says that a task is coming, to the waiters that have stopped looking for one.
    void stir() noexcept {
        if (resting.empty())
            return;
        ++stirs;
        resting.wake();
    }

    bool has_workers() const { return concurrency > reserved_slots && thread_limit() > 1; }
    Watch& watch() const { return *watch_; }
    tbb::task_arena& native() { return native_; }

  private:
    template <class Call> void enter(Seat& seat, Call&& call) {
        if (seat.is_in(*watch_))
            return native_.execute(call);
        stir(); // a full arena makes a task of the call
        nest(seat, +1);
        native_.execute(call);
        nest(seat, -1);
    }
    // A full arena's task of the call may run on another thread, or on the caller's own from a
    // wait inside some other task that it took up meanwhile.
    static bool is_still_at(const Seat& seat, const Frame* frame) {
        return &Seat::here() == &seat && seat.frame == frame;
    }
    static void nest(Seat& seat, int step) {
        std::lock_guard lock(seat.nesting->mutex);
        seat.nesting->depth += step;
    }

    tbb::task_arena native_;
    Watch* watch_;
    std::atomic<int> slots_coming_back_{0};

  public:
    const int concurrency;
    const int reserved_slots;
    const int slots; // oneTBB gives an arena with a reserved slot at least two
    const bool implicit;
    StandIns stand_ins{*this};
    std::atomic<int> stalled_waiters{0};
    WaitList resting;
    std::atomic<unsigned> stirs{0};
};

// The Python object of the arena that this thread is in, if there is one yet.
Ref current_arena();

} // namespace pytbbobs
