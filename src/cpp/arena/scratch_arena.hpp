// For a call into another library that spawns a oneTBB task and does not wait for it.
#pragma once

#include "python/object.hpp"

#include <oneapi/tbb/task_arena.h>
#include <oneapi/tbb/task_group.h>

namespace pytbbobs {

// Runs those tasks too, which the caller's own arena may have no thread left to do.
inline Ref call_in_scratch_arena(Ref callable) {
    Ref result;
    tbb::task_arena(1).execute([&] {
        tbb::task_group group;
        group.run([] {}); // the newest task runs first, so this one runs last
        result = call(callable.get());
        group.wait();
    });
    return checked(result.release());
}

} // namespace pytbbobs
