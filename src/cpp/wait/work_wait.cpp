// Waiting for work: with progress in any arena, and an answer to signals and to exit.
#include "scheduler/work.hpp"

#include <algorithm>

namespace pytbbobs {

class Wait {
  public:
    Wait(Work& work, std::optional<double> timeout, const Arena* preferred, bool tasks_only)
        : work_(work), deadline_(deadline_from(timeout)), preferred_(preferred),
          tasks_only_(tasks_only), waiter_(seat_.region() != no_region),
          entry_(work.waiters_, waiter_) {}

    bool run() {
        while (!take_interrupts() && !done() && !stopped() && !passed(deadline_))
            wait_once();
        if (interrupt_)
            throw PythonError{std::move(interrupt_)};
        require_running();
        return finished_;
    }

  private:
    bool done() { return finished_ = finished_ || (tasks_only_ ? !work_.busy() : work_.idle()); }

    // The first interrupt cancels the work, and the wait goes on until running bodies finish.
    // True for a second one, which ends the wait at once.
    bool take_interrupts() {
        Ref interrupt = take_interrupt();
        if (!interrupt && enclosing_interrupted())
            interrupt = checked(call(PyExc_KeyboardInterrupt).release());
        if (!interrupt)
            return false;
        if (interrupt_)
            return true;
        interrupt_ = std::move(interrupt);
        work_.interrupted_ = true;
        work_.cancel();
        if (!stopped())
            Waiter::wake_all();
        return false;
    }

    // Ctrl-C also ends the waits that the interrupted work's bodies are in, on any thread.
    bool enclosing_interrupted() const {
        return !interrupt_ && enclosing_ && enclosing_->interrupted_;
    }

    bool should_return() {
        return done() || stopped() || stalled_for_good_ || interrupt_pending() ||
               enclosing_interrupted() || passed(deadline_) ||
               version_ != work_.arenas_version_.load();
    }

    template <class Block> void block_until_needed(Block block) {
        while (!should_return()) {
            block();
            if (!done())
                poll_signals();
        }
    }

    void wait_once() {
        version_ = work_.arenas_version_;
        auto arenas = work_.arenas();
        Arena* home = deadline_ ? nullptr : choose_home(arenas);
        std::vector<std::unique_ptr<Attendance>> attended;
        for (const auto& arena : arenas)
            if (arena.get() != home)
                attended.push_back(Attendance::for_caller(arena));
        if (home)
            return run_tasks_in(*home);
        Detached detached;
        block_until_needed([this] { waiter_.sleep(deadline_); });
    }

    Arena* choose_home(const std::vector<std::shared_ptr<Arena>>& arenas) const {
        auto rank = [this](const std::shared_ptr<Arena>& arena) {
            return 2 * seat_.is_in(arena->watch()) + (arena.get() == preferred_);
        };
        auto best = std::ranges::max_element(arenas, {}, rank);
        return best == arenas.end() ? nullptr : best->get();
    }

    void run_tasks_in(Arena& arena) {
        arena.require_outside_hooks();
        Arena::Admission admission(arena);
        Region region = seat_.is_in(arena.watch()) ? seat_.region() : no_region;
        {
            Detached detached;
            std::optional<WaitList::Entry> for_slot(std::in_place, arena.watch().vacancies,
                                                    waiter_);
            block_until_needed([&] {
                bool seated = arena.sit(region, [&] {
                    admission.arrived();
                    for_slot.reset();
                    run_tasks_seated(arena, region);
                });
                if (!seated && arena.watch().threads_inside() >= arena.slots)
                    waiter_.sleep(std::nullopt);
            });
            Watch::catch_up(seat_);
        }
        if (stalled_for_good_ && !done() && !interrupt_pending())
            raise(PyExc_RuntimeError,
                  "this wait is inside isolate(), but the work was started outside it and no "
                  "other thread can run it: start the work inside the same isolate(), or wait "
                  "outside");
    }

    void run_tasks_seated(Arena& arena, Region region) {
        Frame frame(Frame::Kind::wait, region);
        bool stalled = false;
        block_until_needed([&] {
            bool quiet = run_tasks_for_a_tick();
            if (region == no_region) {
                if (quiet)
                    rest_while_quiet(arena);
                return;
            }
            bool is_stalled = quiet && work_.busy() && work_.origin() != region;
            arena.stalled_waiters += is_stalled - std::exchange(stalled, is_stalled);
            int could_come = arena.has_workers() ? std::min(arena.concurrency, thread_limit()) : 1;
            int threads = std::max(could_come, arena.watch().threads_inside());
            stalled_for_good_ = stalled && arena.stalled_waiters >= threads;
        });
        arena.stalled_waiters -= stalled;
    }

    // True if some time went by with nothing to run.
    bool run_tasks_for_a_tick() {
        std::uint64_t tasks_before = seat_.tasks_run;
        Ticks start = ticks();
        waiter_.run_tasks();
        return seat_.tasks_run == tasks_before && ticks() - start > 20'000 * microsecond;
    }

    // oneTBB spins for a millisecond whenever its wait is entered, which at ten ticks a second
    // adds up. The first turn here still picks up any task from before the entry was listed.
    void rest_while_quiet(Arena& arena) {
        WaitList::Entry entry(arena.resting, waiter_);
        unsigned stirs = arena.stirs;
        // Other libraries' tasks do not stir the arena, so look again now and then.
        Deadline until = after(2);
        for (bool quiet = false;
             poll_signals(), !should_return() && stirs == arena.stirs && !passed(until);) {
            if (quiet)
                waiter_.sleep(until);
            else if (!(quiet = run_tasks_for_a_tick()))
                return;
        }
    }

    Work& work_;
    Seat& seat_ = Seat::here();
    Work* const enclosing_ = seat_.enclosing_work();
    const Deadline deadline_;
    const Arena* const preferred_;
    const bool tasks_only_;
    Waiter waiter_;
    WaitList::Entry entry_;
    int version_ = 0;
    bool finished_ = false;
    bool stalled_for_good_ = false;
    Ref interrupt_;
};

bool Work::wait(std::optional<double> timeout, const Arena* preferred, bool ignore_reservations) {
    require_running();
    if (Seat::here().tasks_open(*this) > 0)
        raise(PyExc_RuntimeError,
              "a graph or task group cannot be waited for from inside one of its own bodies or "
              "tasks, which would be waiting for itself: wait outside, or put the inner work in "
              "a graph or group of its own");
    if (idle() && !interrupt_pending())
        return true;
    return Wait(*this, timeout, preferred, ignore_reservations).run();
}

} // namespace pytbbobs
