#include "scheduler/stand_in.hpp"

#include "runtime/lifecycle.hpp"
#include "scheduler/arena.hpp"

#include <deque>
#include <list>
#include <thread>

namespace pytbbobs {
namespace {

// Threads linger after a job, so that a loop of short timed waits does not start one each time.
class Threads {
  public:
    void send_to(std::shared_ptr<Arena> arena) {
        set_threads_started(true);
        std::lock_guard lock(mutex_);
        jobs_.push_back(std::move(arena));
        if (jobs_.size() <= idle_) {
            changed_.notify_all();
            return;
        }
        auto self = running_.emplace(running_.end());
        *self = std::thread([this, self] { run(self); });
    }

    void end_all() {
        std::unique_lock lock(mutex_);
        ending_ = true;
        changed_.notify_all();
        changed_.wait_for(lock, linger, [this] { return running_.empty(); });
        ending_ = false;
        replace_finished(lock, {});
    }

  private:
    static constexpr auto linger = std::chrono::seconds(1);

    void run(std::list<std::thread>::iterator self) {
        // A new thread has its creator's mask, and the creator may be pinned.
        Affinity::of_process().apply();
        std::unique_lock lock(mutex_);
        for (;;) {
            ++idle_;
            changed_.wait_for(lock, linger, [this] { return !jobs_.empty() || ending_; });
            --idle_;
            if (jobs_.empty())
                break;
            auto arena = std::move(jobs_.front());
            jobs_.pop_front();
            lock.unlock();
            arena->stand_ins.serve();
            arena.reset();
            lock.lock();
        }
        std::thread handle = std::move(*self);
        running_.erase(self);
        changed_.notify_all();
        replace_finished(lock, std::move(handle));
    }

    // Each thread joins the one that finished before it, so joining the last one joins them all.
    void replace_finished(std::unique_lock<std::mutex>& lock, std::thread latest) {
        std::swap(finished_, latest);
        lock.unlock();
        if (latest.joinable())
            latest.join();
    }

    std::mutex mutex_;
    std::condition_variable changed_;
    std::deque<std::shared_ptr<Arena>> jobs_;
    std::list<std::thread> running_;
    std::thread finished_;
    std::size_t idle_ = 0;
    bool ending_ = false;
};
Threads& threads = *new Threads;

} // namespace

int StandIns::wanted() const {
    return std::min({callers_, arena_.concurrency + int(callers_inside_.size()), arena_.slots});
}

void StandIns::add(int callers, const Seat* inside) {
    std::lock_guard lock(mutex_);
    callers_ += callers;
    if (inside)
        ++callers_inside_[inside];
    for (; serving_ < wanted(); ++serving_)
        threads.send_to(arena_.shared_from_this());
}

void StandIns::remove(int callers, const Seat* inside) {
    if (stopped())
        return;
    std::lock_guard lock(mutex_);
    callers_ -= callers;
    if (inside && --callers_inside_[inside] == 0)
        callers_inside_.erase(inside);
    if (serving_ > wanted())
        waiters_.wake();
}

int StandIns::others_idle_inside(const Seat& seat) {
    std::lock_guard lock(mutex_);
    return static_cast<int>(callers_inside_.size() - callers_inside_.count(&seat));
}

bool StandIns::dismissed() {
    std::lock_guard lock(mutex_);
    if (serving_ <= wanted() && !stopped())
        return false;
    --serving_;
    return true;
}

void StandIns::serve() {
    Waiter waiter;
    WaitList::Entry for_dismissal(waiters_, waiter);
    while (!dismissed()) {
        std::optional<WaitList::Entry> for_slot(std::in_place, arena_.watch().vacancies, waiter);
        bool served = arena_.sit(no_region, [&] {
            for_slot.reset();
            while (!dismissed())
                waiter.run_tasks();
        });
        if (served)
            return;
        if (arena_.watch().threads_inside() >= arena_.slots)
            waiter.sleep(std::nullopt);
    }
}

Attendance::Attendance(std::shared_ptr<Arena> attended, int threads, const Seat* caller_inside)
    : arena(std::move(attended)), threads_(threads), caller_inside_(caller_inside) {
    arena->stand_ins.add(threads_, caller_inside_);
}

Attendance::~Attendance() { arena->stand_ins.remove(threads_, caller_inside_); }

std::unique_ptr<Attendance> Attendance::for_caller(std::shared_ptr<Arena> arena) {
    const Seat& seat = Seat::here();
    // Counted before the check, so that of two callers at least one sees the other.
    auto attendance =
        std::make_unique<Attendance>(arena, 0, seat.slots_held(arena->watch()) ? &seat : nullptr);
    arena->require_spare_slot();
    return std::make_unique<Attendance>(std::move(arena), 1, attendance->caller_inside_);
}

void end_stand_in_threads() { threads.end_all(); }

} // namespace pytbbobs
