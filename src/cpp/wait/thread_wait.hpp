// Waiting for a dedicated arena's threads to end.
#pragma once

#include "arena/arena.hpp"
#include "wait/condition.hpp"

namespace pytbbobs {

// False at the timeout, and at once if the caller is one of those threads or holds up their work.
inline bool join_threads(Arena& arena, std::optional<double> timeout) {
    DedicatedThreads* threads = arena.dedicated();
    if (!threads || threads->include_this_thread() ||
        ThreadContext::here().slots_held(arena.observer()) > 0 ||
        !await_condition(threads->endings, deadline_from(timeout),
                         [&] { return threads->have_ended(); }))
        return false;
    Detached detached;
    threads->join();
    return true;
}

} // namespace pytbbobs
