#include "arena/arena.hpp"

#include "python/context_vars.hpp"
#include "python/interrupt.hpp"

#include <oneapi/tbb/info.h>

namespace pytbbobs {
namespace {

using NativeArena = tbb::task_arena;

int slot_count(int concurrency, int reserved) {
    return reserved == 0 ? concurrency : std::max(2, concurrency);
}

bool names_cpus(const NativeArena::constraints& constraints) {
    return constraints.numa_id != NativeArena::automatic ||
           constraints.core_type != NativeArena::automatic ||
           constraints.max_threads_per_core != NativeArena::automatic;
}

NativeArena::attach implicit_arena() {
    if (ThreadContext::here().in_hook())
        raise(PyExc_RuntimeError, "this hook's arena has been terminated: name another arena");
    // Makes oneTBB give this thread its arena, if it has none yet.
    tbb::this_task_arena::isolate([] {});
    return {};
}

// One execute(). oneTBB runs it on the caller's thread, or on another if the arena is full.
class ExecuteCall {
  public:
    ExecuteCall(const ArenaObserver& arena, PyObject* callable, PyObject* args, PyObject* kwargs)
        : callable_(callable), args_(args), kwargs_(kwargs) {
        if (caller.is_in(arena))
            isolation_ = caller.isolation();
        else
            variables_ = checked(PyContext_CopyCurrent());
    }

    void run(Detached& detached_caller) {
        bool direct = caller.is_current_at(caller_frame_);
        Frame frame(Frame::Kind::execute, isolation_);
        ArenaObserver::sync_observers(frame.thread);
        // Leaving an arena does not block, so the call and the exit hooks share one hold of the
        // GIL.
        if (direct && !stopped())
            detached_caller.end();
        if (Attached python; python)
            run_attached(frame, direct);
    }

    Ref outcome() {
        raise_pending_interrupt();
        if (exception_)
            throw PythonError{std::move(exception_)};
        if (!result_)
            require_running();
        return std::move(result_);
    }

    ThreadContext& caller = ThreadContext::here();

  private:
    void run_attached(Frame& frame, bool direct) {
        ContextScope scope;
        if (!direct)
            scope.enter(variables_.get());
        bool on_other_thread = &frame.thread != &caller;
        if (on_other_thread) {
            frame.caller_frame = caller_frame_;
            frame.caller_slot = caller_slot_;
        } else if (interrupt_pending()) {
            return;
        }
        isolated(isolation_, [this] { result_ = apply(callable_, args_, kwargs_); });
        if (result_)
            return;
        exception_ = take_exception();
        if (on_other_thread)
            keep_if_interrupt(exception_);
    }

    PyObject *const callable_, *const args_, *const kwargs_;
    const Frame* const caller_frame_ = caller.frame;
    const OccupiedSlot* const caller_slot_ = caller.slot;
    IsolationTag isolation_ = no_isolation;
    Ref variables_, result_, exception_;
};

} // namespace

Arena::Arena(const ArenaSettings& settings)
    : native_(settings.constraints, static_cast<unsigned>(settings.reserved_slots),
              settings.priority,
              settings.fast_leave ? NativeArena::leave_policy::fast
                                  : NativeArena::leave_policy::automatic),
      observer_(new ArenaObserver(native_, names_cpus(settings.constraints), settings.pinned)),
      concurrency(settings.constraints.max_concurrency), reserved_slots(settings.reserved_slots),
      slots(slot_count(concurrency, reserved_slots)), implicit(false) {
    observer_->observe(true);
}

Arena::Arena()
    : native_(implicit_arena()), observer_(new ArenaObserver(native_, false, false)),
      concurrency(tbb::info::default_concurrency()), reserved_slots(1),
      slots(slot_count(concurrency, reserved_slots)), implicit(true) {
    observer_->observe(true);
}

Arena::~Arena() {
    if (stopped()) {
        // Forget the native arena: other threads may hold the locks that freeing it takes.
        new (&native_) NativeArena;
        return;
    }
    observer_->delete_later();
}

Ref Arena::execute(PyObject* callable, PyObject* args, PyObject* kwargs) {
    require_running();
    ReentryCheck reentry(*this);
    ExecuteCall call(*observer_, callable, args, kwargs);
    {
        Detached detached;
        enter(call.caller, [&] {
            reentry.entered();
            call.run(detached);
        });
        ArenaObserver::sync_observers(call.caller);
    }
    return call.outcome();
}

Arena::ReentryCheck::ReentryCheck(Arena& arena) : arena_(arena) {
    ThreadContext& thread = ThreadContext::here();
    if (thread.is_in(arena.observer()))
        return;
    held_ = thread.slots_held(arena.observer());
    if (held_ == 0 || (arena.reentering_slots_ += held_) < arena.slots)
        return;
    entered();
    raise(PyExc_RuntimeError,
          "cannot re-enter this arena from another one: all " + std::to_string(arena.slots) +
              " of its slots are held by calls that are waiting for this one. Give the arena "
              "more slots, or return from the inner execute() first");
}

void Arena::ReentryCheck::entered() noexcept {
    if (held_)
        arena_.reentering_slots_ -= std::exchange(held_, 0);
}

void Arena::require_free_slot() {
    require_outside_hooks();
    const ThreadContext& thread = ThreadContext::here();
    int held = thread.slots_held(*observer_);
    if (held > 0 && held + helpers.others_idle_inside(thread) >= slots)
        raise(PyExc_RuntimeError,
              "this wait runs no tasks itself, and its thread holds the only slot that is left in "
              "the arena, so nothing could run them: wait outside the arena, wait without a "
              "timeout, or give the arena another slot");
}

void Arena::require_outside_hooks() const {
    if (ThreadContext::here().in_hooks_of(*observer_))
        raise(PyExc_RuntimeError,
              "an observer's hook cannot wait for work in the arena that it observes, since the "
              "threads that would run it must pass through the hook too: wait outside the hook");
}

Ref isolate(Ref callable) {
    require_running();
    Frame frame(Frame::Kind::isolate, new_isolation_tag());
    Ref result;
    isolated(frame.isolation, [&] { result = call(callable.get()); });
    return checked(result.release());
}

void Arena::start_phase() {
    require_running();
    set_threads_started(true);
    native_.start_parallel_phase();
}

void Arena::end_phase(bool fast_leave) {
    if (stopped())
        return;
#if TBB_PREVIEW_PARALLEL_PHASE
    native_.end_parallel_phase(fast_leave);
#else
    using Phase = tbb::task_arena::parallel_phase;
    native_.end_parallel_phase(fast_leave ? Phase::flags(Phase::end_flag_fast_leave())
                                          : Phase::flags());
#endif
}

Ref current_arena() {
    OccupiedSlot* slot = ThreadContext::here().slot;
    return slot && slot->observer->weak_arena ? referent(slot->observer->weak_arena) : Ref();
}

} // namespace pytbbobs
