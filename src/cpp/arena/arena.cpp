#include "scheduler/arena.hpp"

#include "runtime/context_vars.hpp"
#include "runtime/interrupt.hpp"

#include <oneapi/tbb/global_control.h>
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
    if (Seat::here().in_hook())
        raise(PyExc_RuntimeError, "this hook's arena has been terminated: name another arena");
    // Makes oneTBB give this thread its arena, if it has none yet.
    tbb::this_task_arena::isolate([] {});
    return {};
}

} // namespace

int thread_limit() {
    using tbb::global_control;
    return static_cast<int>(global_control::active_value(global_control::max_allowed_parallelism));
}

Region new_region() {
    // Odd, because oneTBB's own tags are addresses.
    static std::atomic<Region> last{1};
    return last += 2;
}

Arena::Arena(const ArenaSettings& settings)
    : native_(settings.constraints, static_cast<unsigned>(settings.reserved_slots),
              settings.priority,
              settings.fast_leave ? NativeArena::leave_policy::fast
                                  : NativeArena::leave_policy::automatic),
      watch_(new Watch(native_, names_cpus(settings.constraints), settings.pinned)),
      concurrency(settings.constraints.max_concurrency), reserved_slots(settings.reserved_slots),
      slots(slot_count(concurrency, reserved_slots)), implicit(false) {
    watch_->observe(true);
}

Arena::Arena()
    : native_(implicit_arena()), watch_(new Watch(native_, false, false)),
      concurrency(tbb::info::default_concurrency()), reserved_slots(1),
      slots(slot_count(concurrency, reserved_slots)), implicit(true) {
    watch_->observe(true);
}

Arena::~Arena() {
    if (stopped()) {
        // Forget the native arena: other threads may hold the locks that freeing it takes.
        new (&native_) NativeArena;
        return;
    }
    watch_->retire();
}

Ref Arena::execute(PyObject* callable, PyObject* args, PyObject* kwargs) {
    require_running();
    Admission admission(*this);
    Seat& caller = Seat::here();
    const Frame* caller_frame = caller.frame;
    const Stay* caller_stay = caller.stay;
    bool already_inside = caller.is_in(*watch_);
    Region region = already_inside ? caller.region() : no_region;
    Ref variables = already_inside ? Ref() : checked(PyContext_CopyCurrent());
    Ref result, exception;
    {
        Detached detached;
        enter(caller, [&] {
            admission.arrived();
            bool direct = is_still_at(caller, caller_frame);
            Frame frame(Frame::Kind::execute, region);
            Watch::catch_up(frame.seat);
            // Leaving an arena does not block, so the call and the exit hooks share one hold of the
            // GIL.
            if (direct && !stopped())
                detached.end();
            Attached python;
            if (!python)
                return;
            ContextScope scope;
            if (!direct)
                scope.enter(variables.get());
            if (&frame.seat != &caller) {
                frame.caller_frame = caller_frame;
                frame.caller_stay = caller_stay;
            } else if (interrupt_pending()) {
                return;
            }
            isolated(region, [&] { result = apply(callable, args, kwargs); });
            if (!result) {
                exception = take_exception();
                if (&frame.seat != &caller)
                    keep_if_interrupt(exception);
            }
        });
        Watch::catch_up(caller);
    }
    raise_pending_interrupt();
    if (exception)
        throw PythonError{std::move(exception)};
    if (!result)
        require_running();
    return result;
}

Arena::Admission::Admission(Arena& arena) : arena_(arena) {
    Seat& seat = Seat::here();
    if (seat.is_in(arena.watch()))
        return;
    held_ = seat.slots_held(arena.watch());
    if (held_ == 0 || (arena.slots_coming_back_ += held_) < arena.slots)
        return;
    arrived();
    raise(PyExc_RuntimeError,
          "cannot re-enter this arena from another one: all " + std::to_string(arena.slots) +
              " of its slots are held by calls that are waiting for this one. Give the arena "
              "more slots, or return from the inner execute() first");
}

void Arena::Admission::arrived() noexcept {
    if (held_)
        arena_.slots_coming_back_ -= std::exchange(held_, 0);
}

void Arena::require_spare_slot() {
    require_outside_hooks();
    const Seat& seat = Seat::here();
    int held = seat.slots_held(*watch_);
    if (held > 0 && held + stand_ins.others_idle_inside(seat) >= slots)
        raise(PyExc_RuntimeError,
              "this wait runs no tasks itself, and its thread holds the only slot that is left in "
              "the arena, so nothing could run them: wait outside the arena, wait without a "
              "timeout, or give the arena another slot");
}

void Arena::require_outside_hooks() const {
    if (Seat::here().in_hooks_of(*watch_))
        raise(PyExc_RuntimeError,
              "an observer's hook cannot wait for work in the arena that it observes, since the "
              "threads that would run it must pass through the hook too: wait outside the hook");
}

Ref current_arena() {
    Stay* stay = Seat::here().stay;
    return stay && stay->watch->weak_arena ? referent(stay->watch->weak_arena) : Ref();
}

} // namespace pytbbobs
