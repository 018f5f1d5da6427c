#include "arena/scheduler_handle.hpp"

#include <oneapi/tbb/global_control.h>

#include <atomic>
#include <memory>

namespace pytbbobs {
namespace {

using Handle = tbb::task_scheduler_handle;

std::atomic<Handle*> kept{nullptr};

} // namespace

void keep_scheduler_handle() {
    if (!kept.load())
        delete kept.exchange(new Handle(tbb::attach{}));
}

bool finalize_scheduler() {
    std::unique_ptr<Handle> taken(kept.exchange(nullptr));
    Handle handle = taken ? std::move(*taken) : Handle(tbb::attach{});
    if (tbb::finalize(handle, std::nothrow))
        return true;
    if (taken)
        keep_scheduler_handle();
    return false;
}

} // namespace pytbbobs
