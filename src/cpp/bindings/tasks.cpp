// Binds tasks/: execute and task groups.
#include "bindings/casters.hpp"
#include "tasks/execute.hpp"
#include "tasks/group.hpp"

namespace pytbbobs {

namespace {

// These are written against the C API, because pybind11's argument handling would double the
// cost of a call.
PyObject* execute_fast(PyObject*, PyObject* const* args, Py_ssize_t count) {
    return as_c_function([&] {
        if (count != 4 || !PyTuple_Check(args[2]) || !PyDict_Check(args[3]))
            raise(PyExc_TypeError, "execute(handle, callable, args, kwargs)");
        auto* arena = static_cast<Arena*>(PyCapsule_GetPointer(args[0], nullptr));
        return arena ? execute(*arena, args[1], args[2], args[3]) : Ref();
    });
}

PyObject* run_task(PyObject*, PyObject* const* args, Py_ssize_t count) {
    return as_c_function([&] {
        if (count != 8 || !PyTuple_Check(args[3]) || !PyDict_Check(args[4]))
            raise(PyExc_TypeError,
                  "run_task(group, arena, callable, args, kwargs, on_failure, enqueued, awaited)");
        value_of<Group>(args[0])->run(
            *value_of<Arena>(args[1]), {Ref::borrow(args[1]), Ref::borrow(args[5])},
            {args[2], args[3], args[4]}, args[6] == Py_True, args[7] == Py_True);
        return Ref::borrow(Py_None);
    });
}

// Whether the group was cancelled, or None at the timeout.
PyObject* wait_for_group(PyObject*, PyObject* const* args, Py_ssize_t count) {
    return as_c_function([&] {
        if (count != 3 || (args[1] != Py_None && !PyFloat_Check(args[1])))
            raise(PyExc_TypeError, "wait_for_group(group, timeout, preferred_arena)");
        Group& group = *value_of<Group>(args[0]);
        auto timeout =
            args[1] == Py_None ? std::nullopt : std::optional(PyFloat_AS_DOUBLE(args[1]));
        if (!group.wait(timeout, args[2] == Py_None ? nullptr : value_of<Arena>(args[2])))
            return Ref::borrow(Py_None);
        return Ref::borrow(group.cancelled() ? Py_True : Py_False);
    });
}

PyMethodDef functions[] = {
    {"execute", _PyCFunction_CAST(execute_fast), METH_FASTCALL, nullptr},
    {"run_task", _PyCFunction_CAST(run_task), METH_FASTCALL, nullptr},
    {"wait_for_group", _PyCFunction_CAST(wait_for_group), METH_FASTCALL, nullptr},
    {},
};

} // namespace

void bind_tasks(py::module_& module) {
    PyModule_AddFunctions(module.ptr(), functions);
    py::class_<Group, Work>(module, "Group")
        .def_static("create",
                    [] {
                        py::object group = py::cast(std::make_unique<Group>());
                        value_of<Group>(group.ptr())->set_owner(group.ptr());
                        return group;
                    })
        .def("run_range",
             [](Group& group, py::object arena, Ref callable, Ref on_failure, std::size_t size,
                std::size_t grain) {
                 group.run_range(arena.cast<Arena&>(), {Ref::borrow(arena.ptr()), on_failure},
                                 callable, size, grain);
             })
        .def("uncancel", &Group::uncancel);
}

} // namespace pytbbobs
