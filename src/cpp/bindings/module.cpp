// The extension module, pytbbobs._core. The public API and all checking of arguments are in Python.
#include "bindings/casters.hpp"
#include "tbb_private/version.hpp"

namespace {

void refuse_later_onetbb() {
    if (!pytbbobs::tbb_private::runtime_is_supported())
        throw pybind11::import_error(
            std::string("oneTBB ") + TBB_runtime_version() +
            " is loaded, but pytbbobs was built against " TBB_VERSION_STRING
            " and relies on details that a later major version may change: install oneTBB " +
            std::to_string(TBB_VERSION_MAJOR) + ", or upgrade or rebuild pytbbobs");
}

} // namespace

PYBIND11_MODULE(_core, module, pybind11::mod_gil_not_used()) {
    refuse_later_onetbb();
    pytbbobs::bind_platform(module);
    pytbbobs::bind_python(module);
    pytbbobs::bind_trace(module);
    pytbbobs::bind_arena(module);
    pytbbobs::bind_inner_threads(module);
    pytbbobs::bind_wait(module);
    pytbbobs::bind_tasks(module);
    pytbbobs::bind_flow(module);
    pytbbobs::bind_pipeline(module);
}
