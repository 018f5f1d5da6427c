// Carries a signal handler's exception from a hook or body, past oneTBB's frames, to the
// interrupted call.
#pragma once

#include "python/gil.hpp"
#include "python/lifecycle.hpp"
#include "python/parker.hpp"

namespace pytbbobs {

// If a signal handler may have raised `exception` here, keeps it for this thread's caller.
bool keep_if_interrupt(const Ref& exception) noexcept;
// It takes an exception, and says whether a signal handler raised that.
void set_handler_test(Ref function);
// For an exception that has no other owner: the interrupted caller or sys.unraisablehook.
void report(Ref exception, PyObject* where) noexcept;

bool interrupt_pending() noexcept;
// Whether the pending one is a signal handler's, other than for Ctrl-C. It will come only once.
bool is_interrupt_urgent() noexcept;
Ref take_interrupt() noexcept;
void raise_pending_interrupt();

// Runs Python's signal handlers, and keeps what they raise. Called attached or not.
void poll_signals() noexcept;

// Free-threaded Python leaves an object that another thread dropped for its creator to free, which
// that thread does only on entering a Python function. Loops that may call nothing but C use this.
void run_deferred_frees() noexcept;
void set_empty_function(Ref function);

} // namespace pytbbobs
