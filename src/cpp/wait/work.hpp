// What graphs and task groups share: a count of unfinished tasks, cancellation, and waiting.
#pragma once

#include "runtime/interrupt.hpp"
#include "scheduler/arena.hpp"

namespace pytbbobs {

class Work {
  public:
    Work() = default;
    Work(const Work&) = delete;
    virtual ~Work() = default;

    // The Python object that owns this. Busy work holds a reference to it.
    void set_owner(PyObject* owner) { owner_ = owner; }

    // Only an attached thread makes idle work busy. The last release attaches, and may destroy
    // the work.
    bool hold() noexcept {
        bool was_idle = pending_.fetch_add(1) == 0;
        if (was_idle)
            become_busy();
        return was_idle;
    }
    void release() noexcept {
        if (pending_.fetch_sub(1) == 1)
            settle();
    }

    bool busy() const { return pending_.load() > 0 || pins_.load() > 0; }
    bool idle() const {
        // A reservation can turn into a task and a task into a reservation, so both have to be
        // absent at one moment.
        unsigned changes = reservation_changes_.load();
        return !busy() && (cancelled_ || (changes % 2 == 0 && changes == reservation_changes_));
    }
    // Callers take turns.
    void set_reserved(bool reserved);

    void cancel() noexcept;
    bool cancelled() const { return cancelled_.load(std::memory_order_acquire) || stopped(); }

    // The isolated region in which all the current work was started, if there is just one.
    Region origin() const { return origin_.load(); }

    // False at the timeout. An untimed wait runs tasks, in `preferred` if the work is there.
    bool wait(std::optional<double> timeout, const Arena* preferred = nullptr,
              bool ignore_reservations = false);

    // Has stand-ins run the work whenever there is any, from now on.
    enum class Attend { never, if_workerless, always };
    void attend_while_busy(Attend when);

  protected:
    // For a caller that is about to start work in `arena`.
    void note_origin(const Arena& arena, bool was_idle) noexcept;
    void use_arena(const std::shared_ptr<Arena>& arena);
    std::vector<std::shared_ptr<Arena>> arenas();
    std::vector<std::shared_ptr<Arena>> take_arenas();
    void uncancel() { cancelled_ = interrupted_ = false; }
    bool held_only_by_caller() const { return pending_.load() == 1; }
    // True only while no thread can touch the work's objects without attaching first.
    bool unpinned() const { return pins_.load() == 0; }

    // These three are called attached.
    virtual void on_cancel() noexcept {}
    virtual void before_idle() noexcept {}
    virtual void on_idle() noexcept {}
    // Whether the arenas are let go of between spells of work.
    virtual bool keeps_arenas() const { return true; }

  private:
    friend class Wait;
    void become_busy() noexcept;
    void settle() noexcept;
    void attend(const std::shared_ptr<Arena>& arena);
    void attend_all();
    void announce_if_idle() noexcept;

    PyObject* owner_ = nullptr;
    std::atomic<long> pending_{0};
    std::atomic<int> pins_{0};
    std::atomic<unsigned> reservation_changes_{0}; // odd while reserved
    std::atomic<bool> cancelled_{false};
    std::atomic<bool> interrupted_{false};
    std::atomic<Region> origin_{no_region};
    WaitList waiters_;

    std::mutex mutex_;
    std::vector<std::shared_ptr<Arena>> arenas_;
    std::atomic<int> arenas_version_{0};
    std::atomic<Attend> attendance_{Attend::never};
    std::vector<std::unique_ptr<Attendance>> attended_;
};

} // namespace pytbbobs
