#include "flow/dispatch/body_runner.hpp"

namespace pytbbobs {

[[gnu::noinline]] bool BodyRunner::attach_now() {
    bool attached = pytbbobs::attach(*python_);
    restart_clock(); // waiting for the GIL is not the body's time
    return attached;
}

[[gnu::noinline]] void BodyRunner::record(const BodyNode& node, Ticks end,
                                          std::int64_t waiting) const {
    if (node.is_traced)
        trace::record({now_, end, trace::Kind::call, node.id, queue.all.arena->observer().id,
                       static_cast<std::int32_t>(waiting),
                       is_caller() ? -1 : thread_.slot_index()});
}

} // namespace pytbbobs
