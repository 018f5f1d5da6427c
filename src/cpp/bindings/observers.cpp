#include "runtime/casters.hpp"
#include "runtime/interrupt.hpp"
#include "scheduler/arena.hpp"
#include "scheduler/pinning.hpp"
#include "scheduler/trampoline.hpp"

namespace pytbbobs {

// The leading underscores keep these names out of the way of users' subclasses.
void bind_observers(py::module_& module) {
    py::class_<Observer, PythonObserver, std::shared_ptr<Observer>>(module, "Observer")
        .def(py::init_alias())
        .def("_set_overrides",
             [](py::object self, bool first_entry, bool entry, bool exit) {
                 dynamic_cast<PythonObserver&>(self.cast<Observer&>())
                     .set_overrides(self.ptr(), first_entry, entry, exit);
             })
        .def("_enable", &Observer::enable)
        .def("_stop_entries", [](Observer& observer) { observer.stop_entries(); })
        .def("_disable", &Observer::disable)
        .def("_is_enabled", &Observer::is_enabled)
        .def("_await_exits", &Observer::await_exits)
        .def("_await_hooks", &Observer::await_hooks);

    py::class_<PinningObserver, Observer, std::shared_ptr<PinningObserver>>(module, "Pinner")
        .def(py::init())
        .def("_set_masks", &PinningObserver::set_masks);

    module.def("catch_up", [] {
        Watch::catch_up(Seat::here());
        raise_pending_interrupt();
    });
}

} // namespace pytbbobs
