#include "python/interrupt.hpp"

namespace pytbbobs {
namespace {

thread_local PyObject* pending = nullptr;
thread_local bool urgent = false;
PyObject* empty_function = nullptr;
PyObject* came_from_handler = nullptr;

bool is(const Ref& exception, PyObject* type) {
    return PyErr_GivenExceptionMatches(exception.get(), type);
}

void keep(Ref exception, bool from_handler = true) {
    if (!pending) {
        urgent = from_handler && !is(exception, PyExc_KeyboardInterrupt);
        pending = exception.release();
    }
    Parker::wake_this_thread();
}

bool is_from_handler(const Ref& exception) {
    Ref answer = call(came_from_handler, exception.get());
    // A handler may run in that call too.
    if (Ref other = answer ? Ref() : take_exception(); other && !is(other, PyExc_RecursionError))
        keep(std::move(other));
    return answer.get() == Py_True;
}

} // namespace

[[gnu::noinline]] bool keep_if_interrupt(const Ref& exception) noexcept {
    if (!on_main_thread() || stopped())
        return false;
    bool from_handler = is(exception, PyExc_KeyboardInterrupt) || is_from_handler(exception);
    if (!from_handler && !is(exception, PyExc_SystemExit))
        return false;
    keep(exception, from_handler);
    return true;
}

[[gnu::noinline]] void report(Ref exception, PyObject* where) noexcept {
    if (stopped() || keep_if_interrupt(exception))
        return;
    // SystemExit is silent on other threads, as it is in threading.
    if (!PyErr_GivenExceptionMatches(exception.get(), PyExc_SystemExit))
        write_unraisable(std::move(exception), where);
}

bool interrupt_pending() noexcept { return pending != nullptr; }

bool is_interrupt_urgent() noexcept { return pending && urgent; }

Ref take_interrupt() noexcept { return Ref::steal(std::exchange(pending, nullptr)); }

void raise_pending_interrupt() {
    if (pending)
        throw PythonError{take_interrupt()};
}

[[gnu::noinline]] void poll_signals() noexcept {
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
