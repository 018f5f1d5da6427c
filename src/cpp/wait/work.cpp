#include "scheduler/work.hpp"

#include <algorithm>

namespace pytbbobs {

void Work::note_origin(const Arena& arena, bool was_idle) noexcept {
    Seat& seat = Seat::here();
    Region region = seat.is_in(arena.watch()) ? seat.region() : no_region;
    if (origin_.load() != region)
        origin_ = was_idle ? region : no_region;
}

void Work::become_busy() noexcept {
    ++pins_;
    Py_INCREF(owner_);
    if (attendance_ != Attend::never)
        attend_all();
}

void Work::attend_while_busy(Attend when) {
    if (stopped())
        return;
    attendance_ = when;
    attend_all();
}

void Work::attend_all() {
    std::vector<std::unique_ptr<Attendance>> replaced;
    std::lock_guard lock(mutex_);
    replaced.swap(attended_);
    if (attendance_ != Attend::never && pending_.load() > 0)
        for (const auto& arena : arenas_)
            attend(arena);
}

void Work::attend(const std::shared_ptr<Arena>& arena) {
    bool reserved_only = arena->concurrency == arena->reserved_slots;
    if (attendance_ == Attend::always || reserved_only || thread_limit() == 1)
        attended_.push_back(
            std::make_unique<Attendance>(arena, std::max(1, arena->reserved_slots), nullptr));
}

void Work::settle() noexcept {
    Attached python;
    if (!python)
        return;
    Ref owner = Ref::steal(owner_);
    before_idle();
    if (attendance_ != Attend::never || !keeps_arenas()) {
        std::vector<std::unique_ptr<Attendance>> attended;
        std::vector<std::shared_ptr<Arena>> used;
        std::lock_guard lock(mutex_);
        if (pending_.load() == 0) {
            attended.swap(attended_);
            if (!keeps_arenas())
                used.swap(arenas_);
        }
    }
    --pins_;
    announce_if_idle();
}

void Work::announce_if_idle() noexcept {
    if (busy())
        return;
    waiters_.wake();
    if (idle())
        on_idle();
}

void Work::set_reserved(bool reserved) {
    if (reserved != (reservation_changes_ % 2 == 1))
        ++reservation_changes_;
    if (!reserved && !stopped())
        announce_if_idle();
}

void Work::cancel() noexcept {
    if (cancelled_.exchange(true) || stopped())
        return;
    on_cancel();
    announce_if_idle();
}

void Work::use_arena(const std::shared_ptr<Arena>& arena) {
    {
        std::lock_guard lock(mutex_);
        if (std::find(arenas_.begin(), arenas_.end(), arena) != arenas_.end())
            return;
        arenas_.push_back(arena);
        ++arenas_version_;
        if (attendance_ != Attend::never && pending_.load() > 0)
            attend(arena);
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
