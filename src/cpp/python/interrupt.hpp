// Carries a KeyboardInterrupt from a hook or body, past oneTBB's frames, to the interrupted call.
#pragma once

#include "runtime/door.hpp"
#include "runtime/lifecycle.hpp"
#include "runtime/waiter.hpp"

namespace pytbbobs {

// If a signal handler may have raised `exception` here, keeps it for this thread's caller.
bool keep_if_interrupt(const Ref& exception) noexcept;
// For an exception that has no other owner: the interrupted caller or sys.unraisablehook.
void report(Ref exception, PyObject* where) noexcept;

bool interrupt_pending() noexcept;
Ref take_interrupt() noexcept;
void raise_pending_interrupt();

// Runs Python's signal handlers, and keeps what they raise. Called attached or not.
void poll_signals() noexcept;

// Free-threaded Python leaves an object that another thread dropped for its creator to free, which
// that thread does only on entering a Python function. Loops that may call nothing but C use this.
void run_deferred_frees() noexcept;
void set_empty_function(Ref function);

// Blocks, running no tasks, until `ready()`. False at the deadline. Raises on Ctrl-C and at exit.
template <class Ready> bool await_condition(WaitList& list, Deadline deadline, Ready ready) {
    if (ready())
        return true;
    require_running();
    Waiter waiter;
    WaitList::Entry entry(list, waiter);
    {
        Detached detached;
        while (!ready()) {
            if (stopped() || interrupt_pending())
                break;
            if (passed(deadline))
                return false;
            waiter.spin(60 * microsecond);
            waiter.sleep(deadline);
            if (!ready())
                poll_signals();
        }
    }
    raise_pending_interrupt();
    require_running();
    return true;
}

// A one-way flag. Unlike threading.Event it spins briefly before it sleeps.
class Latch {
  public:
    void set() noexcept {
        set_ = true;
        waiters_.wake();
    }
    bool wait(std::optional<double> timeout) {
        return await_condition(waiters_, deadline_from(timeout), [this] { return set_.load(); });
    }

  private:
    std::atomic<bool> set_{false};
    WaitList waiters_;
};

} // namespace pytbbobs
