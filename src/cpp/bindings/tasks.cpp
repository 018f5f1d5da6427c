#include "runtime/casters.hpp"
#include "scheduler/group.hpp"

#include <pybind11/native_enum.h>

namespace pytbbobs {

void bind_work(py::module_& module) {
    py::native_enum<Work::Attend>(module, "Attend", "enum.Enum")
        .value("never", Work::Attend::never)
        .value("if_workerless", Work::Attend::if_workerless)
        .value("always", Work::Attend::always)
        .finalize();

    py::class_<Work>(module, "Work")
        .def("wait", &Work::wait)
        .def("cancel", &Work::cancel)
        .def("cancelled", &Work::cancelled)
        .def("idle", &Work::idle)
        .def("set_reserved", &Work::set_reserved)
        .def("attend_while_busy", &Work::attend_while_busy)
        .def("is_running_here", [](const Work& work) { return Seat::here().tasks_open(work) > 0; });

    py::class_<Group, Work>(module, "Group")
        .def_static("create",
                    [] {
                        py::object group = py::cast(std::make_unique<Group>());
                        group.cast<Group&>().set_owner(group.ptr());
                        return group;
                    })
        .def("run",
             [](Group& group, py::object arena, Ref callable, Ref args, Ref kwargs, Ref on_failure,
                bool enqueued, bool awaited) {
                 group.run(arena.cast<Arena&>(),
                           {Ref::borrow(arena.ptr()), callable, args, kwargs, on_failure}, enqueued,
                           awaited);
             })
        .def("run_range",
             [](Group& group, py::object arena, Ref callable, Ref on_failure, std::size_t size,
                std::size_t grain) {
                 group.run_range(arena.cast<Arena&>(),
                                 {Ref::borrow(arena.ptr()), callable, {}, {}, on_failure}, size,
                                 grain);
             })
        .def("uncancel", &Group::uncancel);
}

} // namespace pytbbobs
