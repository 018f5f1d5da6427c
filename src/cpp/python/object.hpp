// Owned Python references, calls and exceptions. Everything here needs an attached thread.
#pragma once

#include <Python.h>

#include <exception>
#include <string>
#include <utility>

namespace pytbbobs {

[[noreturn]] void hang_thread() noexcept;

// Before 3.14, CPython ends a thread that asks for the GIL during finalisation with a forced
// unwind. Any C API call that can run Python goes through here, so that the unwind stops short of
// our destructors and oneTBB's frames.
template <class Call> decltype(auto) stop_unwinding(Call&& call) noexcept {
    try {
        return call();
    } catch (...) {
        hang_thread();
    }
}

class Ref {
  public:
    Ref() = default;
    static Ref steal(PyObject* object) { return Ref(object); }
    static Ref borrow(PyObject* object) { return Ref(Py_XNewRef(object)); }
    Ref(const Ref& other) : object_(Py_XNewRef(other.object_)) {}
    Ref(Ref&& other) noexcept : object_(other.release()) {}
    Ref& operator=(Ref other) noexcept {
        std::swap(object_, other.object_);
        return *this;
    }
    ~Ref() {
        if (object_)
            stop_unwinding([this] { Py_DECREF(object_); });
    }

    PyObject* get() const { return object_; }
    PyObject* release() { return std::exchange(object_, nullptr); }
    explicit operator bool() const { return object_ != nullptr; }

  private:
    explicit Ref(PyObject* object) : object_(object) {}
    PyObject* object_ = nullptr;
};

// Null, with the error indicator set, if the callable raises.
template <class... Objects> Ref call(PyObject* callable, Objects... objects) noexcept {
    PyObject* arguments[] = {nullptr, objects...};
    return Ref::steal(stop_unwinding([&] {
        return PyObject_Vectorcall(callable, arguments + 1,
                                   sizeof...(objects) | PY_VECTORCALL_ARGUMENTS_OFFSET, nullptr);
    }));
}

Ref apply(PyObject* callable, PyObject* args, PyObject* kwargs) noexcept;
// Null at the end of the iterator too; PyErr_Occurred tells which.
Ref next_of(PyObject* iterator) noexcept;
// Null if the referent is gone.
Ref referent(PyObject* weak) noexcept;

Ref take_exception() noexcept;
void set_exception(Ref exception) noexcept;
void write_unraisable(Ref exception, PyObject* where) noexcept;

// Becomes a Python exception in the bindings. Never thrown through oneTBB.
struct PythonError {
    Ref exception;
};
[[noreturn]] void raise(PyObject* type, const std::string& text);
// Takes a new reference from the C API, or throws the error that it left.
Ref checked(PyObject* result);

// Runs the body of a C API function, turning what it throws into a Python exception.
template <class Body> PyObject* as_c_function(Body body) {
    try {
        return body().release();
    } catch (PythonError& error) {
        set_exception(std::move(error.exception));
    } catch (const std::exception& error) {
        PyErr_SetString(PyExc_RuntimeError, error.what());
    }
    return nullptr;
}

} // namespace pytbbobs
