// Binds tasks/: task groups.
#include "bindings/casters.hpp"
#include "tasks/group.hpp"

namespace pytbbobs {

void bind_tasks(py::module_& module) {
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
