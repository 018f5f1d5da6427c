#include "python/interrupt.hpp"

namespace pytbbobs {
namespace {

thread_local PyObject* pending = nullptr;
PyObject* empty_function = nullptr;
PyObject* came_from_handler = nullptr;

void keep(Ref exception) {
    if (!pending)
        pending = exception.release();
    Parker::wake_this_thread();
}

} // namespace

bool keep_if_interrupt(const Ref& exception) noexcept {
    auto is = [&](PyObject* type) { return PyErr_GivenExceptionMatches(exception.get(), type); };
    if (!on_main_thread() || stopped())
        return false;
    bool is_interrupt = is(PyExc_KeyboardInterrupt) || is(PyExc_SystemExit);
    if (!is_interrupt) {
        Ref answer = call(came_from_handler, exception.get());
        is_interrupt = answer.get() == Py_True;
        // A handler may run in that call too.
        if (Ref other = answer ? Ref() : take_exception();
            other && !PyErr_GivenExceptionMatches(other.get(), PyExc_RecursionError))
            keep(std::move(other));
    }
    if (is_interrupt)
        keep(exception);
    return is_interrupt;
}

void report(Ref exception, PyObject* where) noexcept {
    if (stopped() || keep_if_interrupt(exception))
        return;
    // SystemExit is silent on other threads, as it is in threading.
    if (!PyErr_GivenExceptionMatches(exception.get(), PyExc_SystemExit))
        write_unraisable(std::move(exception), where);
}

bool interrupt_pending() noexcept { return pending != nullptr; }

Ref take_interrupt() noexcept { return Ref::steal(std::exchange(pending, nullptr)); }

void raise_pending_interrupt() {
    if (pending)
        throw PythonError{take_interrupt()};
}

void poll_signals() noexcept {
    if (!on_main_thread())
        return;
    if (Attached python; python && stop_unwinding(PyErr_CheckSignals) < 0)
        keep(take_exception());
}

void run_deferred_frees() noexcept {
#ifdef Py_GIL_DISABLED
    if (call(empty_function))
        return;
    if (on_main_thread()) // signal handlers run there too
        keep(take_exception());
    else
        report(take_exception(), empty_function);
#endif
}

void set_handler_test(Ref function) { came_from_handler = function.release(); }

void set_empty_function(Ref function) { empty_function = function.release(); }

} // namespace pytbbobs
