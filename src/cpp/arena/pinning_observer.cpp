#include "arena/pinning_observer.hpp"

#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>

namespace pytbbobs {

void PinningObserver::set_masks(const std::vector<std::vector<int>>& masks) {
    std::lock_guard lock(pins_mutex_);
    masks_ = std::vector<Affinity>(masks.begin(), masks.end());
}

void PinningObserver::on_scheduler_entry(bool) {
    ThreadContext& thread = ThreadContext::here();
    auto slot = static_cast<std::size_t>(thread.slot_index());
    std::lock_guard lock(pins_mutex_);
    if (thread.frame->entry->subscription->is_off())
        return;
    pins_.push_back({static_cast<pid_t>(syscall(SYS_gettid)), thread.nesting, thread.nesting->depth,
                     Affinity::of_thread()});
    masks_[slot % masks_.size()].apply();
}

void PinningObserver::on_scheduler_exit(bool) {
    const auto& nesting = ThreadContext::here().nesting;
    std::lock_guard lock(pins_mutex_);
    auto pin = std::find_if(pins_.rbegin(), pins_.rend(),
                            [&](const Pin& held) { return held.nesting == nesting; });
    if (pin == pins_.rend())
        return;
    pin->before.apply();
    pins_.erase(std::next(pin).base());
}

// A thread that has gone on into another arena belongs to that one for now. It is restored when
// it comes back.
void PinningObserver::on_disabled() {
    std::lock_guard lock(pins_mutex_);
    for (const Pin& pin : pins_) {
        std::lock_guard still(pin.nesting->mutex);
        if (pin.nesting->depth == pin.depth)
            pin.before.apply(pin.thread_id);
    }
    pins_.clear();
}

} // namespace pytbbobs
