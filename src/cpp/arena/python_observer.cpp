#include "scheduler/trampoline.hpp"

#include "runtime/interrupt.hpp"

namespace pytbbobs {
namespace {

PyObject* const hook_names[] = {PyUnicode_InternFromString("on_first_entry"),
                                PyUnicode_InternFromString("on_scheduler_entry"),
                                PyUnicode_InternFromString("on_scheduler_exit")};

} // namespace

PythonObserver::~PythonObserver() {
    if (Attached python; python)
        Ref::steal(weak_self_);
}

void PythonObserver::set_overrides(PyObject* self, bool first_entry, bool entry, bool exit) {
    if (!weak_self_)
        weak_self_ = checked(PyWeakref_NewRef(self, nullptr)).release();
    wants_first_entry_ = first_entry;
    wants_entry_ = entry;
    wants_exit_ = exit;
}

void PythonObserver::on_first_entry(bool is_worker) { call_hook(first_entry, is_worker); }

void PythonObserver::on_scheduler_entry(bool is_worker) {
    if (wants_entry_)
        call_hook(entry, is_worker);
}

void PythonObserver::on_scheduler_exit(bool is_worker) {
    if (wants_exit_)
        call_hook(exit, is_worker);
}

void PythonObserver::call_hook(Hook hook, bool is_worker) noexcept {
    Visit& visit = *Seat::here().frame->visit;
    Attached python;
    // The observer may have been disabled while this thread waited for the GIL.
    if (!python || visit.subscription->is_off()) {
        visit.failed = true;
        return;
    }
    Ref self = visit.owner ? Ref::steal(std::exchange(visit.owner, nullptr)) : referent(weak_self_);
    if (!self)
        return;
    Ref result = Ref::steal(shielded([&] {
        return PyObject_CallMethodOneArg(self.get(), hook_names[hook],
                                         is_worker ? Py_True : Py_False);
    }));
    if (!result) {
        report(take_exception(), self.get());
        visit.failed = true;
        visit.interrupted = interrupt_pending();
    }
    if (hook != exit && wants_exit_)
        visit.owner = self.release();
}

} // namespace pytbbobs
