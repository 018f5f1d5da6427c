#include "trace/running.hpp"

#include <pthread.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include <algorithm>
#include <mutex>
#include <set>

namespace pytbbobs::trace {
namespace {

struct Stacks {
    std::mutex mutex; // guards `all`
    std::set<const CallStack*> all;
};
// Never destroyed: threads left behind at exit still use it.
Stacks& stacks = *new Stacks;

const int fork_handler = pthread_atfork(nullptr, nullptr, [] {
    new (&stacks) Stacks;
    if (const CallStack* own = CallStack::here())
        stacks.all.insert(own);
});

// These are system calls, so they are made only after a long call. Brief ones
// since the last reading then count as this one's computing.
std::int32_t microseconds_off_cpu(Ticks own_time) {
    thread_local std::int64_t last_reading = 0, last_sleeps = 0;
    if (own_time < 200 * microsecond)
        return 0;
    timespec used;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used);
    std::int64_t reading = used.tv_sec * 1'000'000 + used.tv_nsec / 1000;
    std::int64_t computed = reading - std::exchange(last_reading, reading);
    rusage usage;
    getrusage(RUSAGE_THREAD, &usage);
    if (std::exchange(last_sleeps, usage.ru_nvcsw) == usage.ru_nvcsw)
        return 0; // the OS took the CPU away
    auto elapsed =
        static_cast<std::int64_t>(static_cast<double>(own_time) * seconds_per_tick() * 1e6);
    return static_cast<std::int32_t>(std::clamp<std::int64_t>(elapsed - computed, 0, INT32_MAX));
}

} // namespace

CallStack::CallStack() : thread_(syscall(SYS_gettid)), ident_(pthread_self()) {
    own = this;
    std::lock_guard lock(stacks.mutex);
    stacks.all.insert(this);
}

CallStack::~CallStack() {
    own = nullptr;
    std::lock_guard lock(stacks.mutex);
    stacks.all.erase(this);
}

std::vector<RunningCall> running_calls() {
    std::vector<RunningCall> found;
    std::lock_guard lock(stacks.mutex);
    for (const CallStack* stack : stacks.all)
        for (const CallStack::Entry& entry : stack->entries_) {
            Ticks start = entry.start.load();
            RunningCall call{stack->thread_, stack->ident_, entry.node, entry.arena, start};
            if (start && start == entry.start.load())
                found.push_back(call);
        }
    return found;
}

[[gnu::noinline]] void Call::record(Ticks end, int slot, std::int64_t queued) const {
    trace::record({.start = start_,
                   .end = end,
                   .nested = nested(),
                   .node = entry_.node.load(std::memory_order_relaxed),
                   .arena = entry_.arena.load(std::memory_order_relaxed),
                   .value = static_cast<std::int32_t>(queued),
                   .slot = slot,
                   .off_cpu = microseconds_off_cpu(end - start_ - nested())});
}

} // namespace pytbbobs::trace
