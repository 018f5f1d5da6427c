#include "python/object.hpp"

#include <unistd.h>

namespace pytbbobs {

void hang_thread() noexcept {
    for (;;)
        pause();
}

Ref apply(PyObject* callable, PyObject* args, PyObject* kwargs) noexcept {
    return Ref::steal(stop_unwinding([&] { return PyObject_Call(callable, args, kwargs); }));
}

Ref next_of(PyObject* iterator) noexcept {
    return Ref::steal(stop_unwinding([&] { return PyIter_Next(iterator); }));
}

Ref referent(PyObject* weak) noexcept {
#if PY_VERSION_HEX >= 0x030D0000
    PyObject* object = nullptr;
    PyWeakref_GetRef(weak, &object);
    return Ref::steal(object);
#else
    PyObject* object = PyWeakref_GetObject(weak);
    return Ref::borrow(object == Py_None ? nullptr : object);
#endif
}

[[gnu::noinline]] Ref take_exception() noexcept {
#if PY_VERSION_HEX >= 0x030C0000
    return Ref::steal(PyErr_GetRaisedException());
#else
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    stop_unwinding([&] { PyErr_NormalizeException(&type, &value, &traceback); });
    if (traceback)
        PyException_SetTraceback(value, traceback);
    Py_XDECREF(type);
    Py_XDECREF(traceback);
    return Ref::steal(value);
#endif
}

void set_exception(Ref exception) noexcept {
#if PY_VERSION_HEX >= 0x030C0000
    PyErr_SetRaisedException(exception.release());
#else
    PyObject* value = exception.release();
    PyErr_Restore(Py_NewRef(Py_TYPE(value)), value, PyException_GetTraceback(value));
#endif
}

[[gnu::noinline]] void write_unraisable(Ref exception, PyObject* where) noexcept {
    set_exception(std::move(exception));
    stop_unwinding([&] { PyErr_WriteUnraisable(where); });
}

[[gnu::noinline]] void raise(PyObject* type, const std::string& text) {
    PyErr_SetString(type, text.c_str());
    throw PythonError{take_exception()};
}

Ref checked(PyObject* result) {
    if (!result)
        throw PythonError{take_exception()};
    return Ref::steal(result);
}

} // namespace pytbbobs
