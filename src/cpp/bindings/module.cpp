#include "runtime/casters.hpp"

PYBIND11_MODULE(_core, module, pybind11::mod_gil_not_used()) {
    pytbbobs::bind_runtime(module);
    pytbbobs::bind_trace(module);
    pytbbobs::bind_arenas(module);
    pytbbobs::bind_observers(module);
    pytbbobs::bind_work(module);
    pytbbobs::bind_flow(module);
}
