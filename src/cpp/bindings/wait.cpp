// Binds wait/: what can be waited for, and the waits themselves.
#include "bindings/casters.hpp"
#include "wait/condition.hpp"
#include "wait/observer_wait.hpp"
#include "wait/work.hpp"

#include <pybind11/native_enum.h>

namespace pytbbobs {

void bind_wait(py::module_& module) {
    py::native_enum<Work::UseHelpers>(module, "UseHelpers", "enum.Enum")
        .value("never", Work::UseHelpers::never)
        .value("if_workerless", Work::UseHelpers::if_workerless)
        .value("always", Work::UseHelpers::always)
        .finalize();

    py::class_<Work>(module, "Work")
        .def("wait", &Work::wait)
        .def("cancel", &Work::cancel)
        .def("cancelled", &Work::cancelled)
        .def("idle", &Work::idle)
        .def("set_reserved", &Work::set_reserved)
        .def("use_helpers_while_busy", &Work::use_helpers_while_busy)
        .def("is_running_here",
             [](const Work& work) { return ThreadContext::here().tasks_open(work) > 0; });

    py::class_<Latch>(module, "Latch")
        .def(py::init())
        .def("set", &Latch::set)
        .def("wait", &Latch::wait);

    module.def("await_exits", await_exits);
    module.def("await_hooks", await_hooks);
}

} // namespace pytbbobs
