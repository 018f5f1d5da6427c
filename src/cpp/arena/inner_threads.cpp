#include "arena/inner_threads.hpp"

#include "arena/arena_observer.hpp"
#include "platform/libraries.hpp"
#include "python/interrupt.hpp"

#include <algorithm>
#include <mutex>

namespace pytbbobs {
namespace {

using Scope = ThreadSetting::Scope;
using Settings = std::vector<ThreadSetting>;

struct ProcessSetting {
    ThreadSetting setting;
    int unbounded = 0; // the value to go back to
};

struct Shared {
    std::mutex mutex; // guards the next two, and changes to the third
    std::vector<int> busy_limits;
    std::vector<ProcessSetting> per_process;
    // Replaced by a longer copy and never freed, so that it is read without a lock.
    std::atomic<const Settings*> per_thread{new Settings};
    std::atomic<std::uint64_t> loads_searched{0};
    PyObject* search = nullptr;
};
Shared& shared = *new Shared;

// Returns what undoes it.
int change(const ThreadSetting& setting, int from, int to) {
    if (setting.scope == Scope::thread_override)
        return reinterpret_cast<int (*)(int)>(setting.set)(to);
    reinterpret_cast<void (*)(int)>(setting.set)(to);
    return from;
}

// Others change these too, for the length of a block. A value that is higher than any seen so far
// is such a block's end, and a lower one its start, so it is the highest that is put back.
void update_process_settings() {
    for (auto& [setting, unbounded] : shared.per_process) {
        int now = setting.get();
        int wanted = unbounded = std::max(unbounded, now);
        for (int limit : shared.busy_limits)
            wanted = std::min(wanted, limit);
        if (wanted != now)
            change(setting, now, wanted);
        if (shared.busy_limits.empty())
            unbounded = 0;
    }
}

void search_new_libraries() noexcept {
    std::uint64_t searched = shared.loads_searched, loads = library_loads();
    if (loads == searched)
        return;
    Attached python;
    if (!python)
        return;
    if (call(shared.search))
        shared.loads_searched.compare_exchange_strong(searched, loads);
    else
        report(take_exception(), shared.search);
}

} // namespace

void InnerThreads::set_search(Ref search) { shared.search = search.release(); }

bool InnerThreads::request_search() {
    if (stopped())
        return false;
    --shared.loads_searched; // which also fails the exchange of a search that is under way
    std::lock_guard lock(shared.mutex);
    return !shared.busy_limits.empty();
}

void InnerThreads::add_setting(ThreadSetting setting) {
    if (stopped())
        return;
    std::lock_guard lock(shared.mutex);
    if (setting.scope == Scope::process) {
        if (std::ranges::count(shared.per_process, setting.set,
                               [](const auto& known) { return known.setting.set; }))
            return;
        shared.per_process.push_back({setting});
        update_process_settings();
    } else if (!std::ranges::count(*shared.per_thread, setting.set, &ThreadSetting::set)) {
        auto* longer = new Settings(*shared.per_thread);
        longer->push_back(setting);
        shared.per_thread = longer;
        ArenaObserver::subscriptions_changed();
    }
    catch_up(ThreadContext::here().slot);
}

void InnerThreads::catch_up(OccupiedSlot* slot) noexcept {
    if (!slot)
        return;
    catch_up(slot->outer); // first, since it is undone last
    Changes& changes = slot->inner_threads;
    if (!changes.in_force)
        return;
    const Settings& settings = *shared.per_thread;
    for (; changes.settings_seen < settings.size(); ++changes.settings_seen) {
        const ThreadSetting& setting = settings[changes.settings_seen];
        if (int now = setting.get(); now > changes.arena->limit)
            changes.old_values.emplace_back(setting, change(setting, now, changes.arena->limit));
    }
}

std::optional<int> InnerThreads::limit_here() {
    std::optional<int> lowest;
    for (OccupiedSlot* slot = ThreadContext::here().slot; slot; slot = slot->outer)
        if (const InnerThreads* arena = slot->inner_threads.arena)
            lowest = std::min(arena->limit, lowest.value_or(arena->limit));
    return lowest;
}

// Only the first thread to start and the last to finish take the lock.
bool InnerThreads::try_count(int step) noexcept {
    for (int seen = threads_running_; seen > 0 && seen + step > 0;)
        if (threads_running_.compare_exchange_weak(seen, seen + step))
            return true;
    return false;
}

void InnerThreads::begin(Changes& changes) noexcept {
    if (stopped())
        return;
    changes.in_force = true;
    changes.settings_seen = 0;
    if (!try_count(+1)) {
        search_new_libraries();
        std::lock_guard lock(shared.mutex);
        if (threads_running_ == 0) {
            shared.busy_limits.push_back(limit);
            update_process_settings();
        }
        ++threads_running_;
    }
    catch_up(ThreadContext::here().slot);
}

void InnerThreads::end(Changes& changes) noexcept {
    changes.in_force = false;
    if (stopped())
        return;
    for (const auto& [setting, value] : changes.old_values)
        change(setting, limit, value);
    changes.old_values.clear();
    if (try_count(-1))
        return;
    std::lock_guard lock(shared.mutex);
    if (--threads_running_ > 0)
        return;
    shared.busy_limits.erase(std::ranges::find(shared.busy_limits, limit));
    update_process_settings();
}

} // namespace pytbbobs
