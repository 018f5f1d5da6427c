// Runs calls in private copies of a contextvars.Context.
#pragma once

#include "runtime/object.hpp"

namespace pytbbobs {

class ContextScope {
  public:
    ContextScope() = default;
    ContextScope(const ContextScope&) = delete;
    ~ContextScope() { leave(); }

    // Reuses the copy that is already entered unless a call has changed it, which is rare.
    // False, with the error indicator set, if memory runs out.
    bool enter(PyObject* original) noexcept {
        if (original == original_ && unchanged())
            return true;
        leave();
        copy_ = Ref::steal(shielded([&] { return PyContext_Copy(original); }));
        if (!copy_)
            return false;
        PyContext_Enter(copy_.get());
        original_ = original;
        return true;
    }

    void leave() noexcept {
        if (!original_)
            return;
        PyContext_Exit(copy_.get());
        original_ = nullptr;
        copy_ = {};
    }

  private:
    bool unchanged() noexcept {
        // An untouched copy shares its original's mapping, and CPython tests for that first.
        Ref equal = Ref::steal(
            shielded([&] { return PyContext_Type.tp_richcompare(copy_.get(), original_, Py_EQ); }));
        if (!equal)
            PyErr_Clear();
        return equal.get() == Py_True;
    }

    PyObject* original_ = nullptr;
    Ref copy_;
};

} // namespace pytbbobs
