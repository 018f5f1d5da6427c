#include "arena/global_control.hpp"

#include "arena/helper_threads.hpp"
#include "arena/topology.hpp"
#include "python/gil.hpp"
#include "python/lifecycle.hpp"

namespace pytbbobs {

using tbb::global_control;

Control::Control(global_control::parameter parameter, std::size_t value) {
    require_running();
    read_topology();
    native_ = new global_control(parameter, value);
}

Control::~Control() {
    if (!stopped())
        delete native_;
}

int thread_limit() {
    return static_cast<int>(global_control::active_value(global_control::max_allowed_parallelism));
}

std::size_t stack_size() { return global_control::active_value(global_control::thread_stack_size); }

bool finalize() {
    require_running();
    Detached detached;
    end_helper_threads();
    tbb::task_scheduler_handle handle(tbb::attach{});
    bool finished = tbb::finalize(handle, std::nothrow);
    if (finished)
        set_threads_started(false);
    return finished;
}

} // namespace pytbbobs
