// Runs calls in private copies of a contextvars.Context.
#pragma once

#include "python/object.hpp"

namespace pytbbobs {

// Setting a variable replaces a context's mapping. The collector's hook is the only public way to
// see it, as the last thing visited.
inline PyObject* mapping_of(PyObject* context) noexcept {
    PyObject* last = nullptr;
    auto note = [](PyObject* visited, void* found) {
        return *static_cast<PyObject**>(found) = visited, 0;
    };
    PyContext_Type.tp_traverse(context, note, &last);
    return last;
}

class ContextScope {
  public:
    ContextScope() = default;
    ContextScope(const ContextScope&) = delete;
    ~ContextScope() { leave(); }

    // Reuses the copy that is already entered unless a call has changed it, which is rare.
    // False, with the error indicator set, if memory runs out.
    bool enter(PyObject* original) noexcept {
        if (original == original_ && mapping() == first_mapping_) {
            if (!std::exchange(entered_, true))
                PyContext_Enter(copy_.get());
            return true;
        }
        leave();
        copy_ = Ref::steal(stop_unwinding([&] { return PyContext_Copy(original); }));
        if (!copy_)
            return false;
        PyContext_Enter(copy_.get());
        entered_ = true;
        original_ = original;
        first_mapping_ = mapping();
        return true;
    }

    void leave() noexcept {
        if (!original_)
            return;
        suspend();
        original_ = nullptr;
        copy_ = {};
    }

    // Goes back to the thread's own context, and keeps the copy for the next call.
    void suspend() noexcept {
        if (std::exchange(entered_, false))
            PyContext_Exit(copy_.get());
    }
    PyObject* copy() const { return copy_.get(); }

  private:
    PyObject* mapping() const noexcept { return mapping_of(copy_.get()); }

    PyObject* first_mapping_ = nullptr; // the original keeps it alive
    PyObject* original_ = nullptr;
    Ref copy_;
    bool entered_ = false;
};

} // namespace pytbbobs
