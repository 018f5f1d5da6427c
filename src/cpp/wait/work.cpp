#include "wait/work.hpp"

#include <algorithm>

namespace pytbbobs {

void Work::note_isolation(const Arena& arena, bool was_idle) noexcept {
    ThreadContext& thread = ThreadContext::here();
    arena.follow_owners_mode(thread);
    IsolationTag isolation = thread.is_in(arena.observer()) ? thread.isolation() : no_isolation;
    if (isolation_.load() != isolation)
        isolation_ = was_idle ? isolation : no_isolation;
}

[[gnu::noinline]] void Work::become_busy() noexcept {
    ++owner_references_;
    Py_INCREF(owner_);
    if (use_helpers_)
        request_helpers_everywhere();
}

void Work::use_helpers_while_busy(bool use) {
    if (!stopped() && use_helpers_.exchange(use) != use)
        request_helpers_everywhere();
}

void Work::require_threads() {
    for (const auto& arena : arenas())
        if (!arena->helpers.find_thread())
            raise_thread_refused();
}

void Work::request_helpers_everywhere() {
    std::vector<std::unique_ptr<HelperRequest>> replaced;
    std::lock_guard lock(mutex_);
    replaced.swap(helper_requests_);
    if (use_helpers_ && pending_.load() > 0)
        for (const auto& arena : arenas_)
            request_helpers(arena);
}

void Work::request_helpers(const std::shared_ptr<Arena>& arena) {
    helper_requests_.push_back(
        std::make_unique<HelperRequest>(arena, std::max(1, arena->reserved_slots), nullptr));
}

[[gnu::noinline]] void Work::become_idle() noexcept {
    Attached python;
    if (!python)
        return;
    Ref owner = Ref::steal(owner_);
    before_idle();
    if (use_helpers_ || !keeps_arenas()) {
        std::vector<std::unique_ptr<HelperRequest>> requests;
        std::vector<std::shared_ptr<Arena>> used;
        std::lock_guard lock(mutex_);
        if (pending_.load() == 0) {
            requests.swap(helper_requests_);
            if (!keeps_arenas())
                used.swap(arenas_);
        }
    }
    --owner_references_;
    announce_if_idle();
}

void Work::announce_if_idle() noexcept {
    if (busy())
        return;
    waiters_.wake();
    if (idle())
        on_idle();
}

void Work::set_wait_reserved(bool reserved) {
    if (reserved != (reservation_changes_ % 2 == 1))
        ++reservation_changes_;
    if (!reserved && !stopped())
        announce_if_idle();
}

void Work::cancel() noexcept {
    if (cancelled_.exchange(true) || stopped())
        return;
    on_cancel();
    waiters_.wake();
    announce_if_idle();
}

void Work::use_arena(const std::shared_ptr<Arena>& arena) {
    {
        std::lock_guard lock(mutex_);
        if (std::find(arenas_.begin(), arenas_.end(), arena) != arenas_.end())
            return;
        arenas_.push_back(arena);
        ++arenas_version_;
        if (use_helpers_ && pending_.load() > 0)
            request_helpers(arena);
    }
    waiters_.wake();
}

std::vector<std::shared_ptr<Arena>> Work::arenas() {
    std::lock_guard lock(mutex_);
    return arenas_;
}

std::vector<std::shared_ptr<Arena>> Work::take_arenas() {
    std::lock_guard lock(mutex_);
    return std::exchange(arenas_, {});
}

} // namespace pytbbobs
