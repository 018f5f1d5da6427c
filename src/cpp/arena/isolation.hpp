// Isolated regions. A thread that waits inside one runs only the tasks that carry its tag.
#pragma once

#include "tbb_private/task.hpp"

namespace pytbbobs {

using IsolationTag = std::intptr_t;
constexpr IsolationTag no_isolation = 0;

inline IsolationTag new_isolation_tag() {
    // Odd, because oneTBB's own tags are addresses.
    static std::atomic<IsolationTag> last{1};
    return last += 2;
}

template <class Call> void isolated(IsolationTag isolation, Call&& call) {
    if (isolation == no_isolation)
        return call();
    tbb_private::isolate_with_tag(isolation, call);
}

} // namespace pytbbobs
