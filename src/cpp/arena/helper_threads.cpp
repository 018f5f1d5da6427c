#include "arena/helper_threads.hpp"

#include "arena/arena.hpp"
#include "python/lifecycle.hpp"

#include <deque>
#include <list>
#include <thread>

namespace pytbbobs {
namespace {

// Threads stay for a while after a job, so that a loop of short timed waits does not start one each
// time.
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
        changed_.wait_for(lock, idle_timeout, [this] { return running_.empty(); });
        ending_ = false;
        replace_finished(lock, {});
    }

  private:
    static constexpr auto idle_timeout = std::chrono::seconds(1);

    void run(std::list<std::thread>::iterator self) {
        // A new thread has its creator's mask, and the creator may be pinned.
        Affinity::of_process().apply();
        std::unique_lock lock(mutex_);
        for (;;) {
            ++idle_;
            changed_.wait_for(lock, idle_timeout, [this] { return !jobs_.empty() || ending_; });
            --idle_;
            if (jobs_.empty())
                break;
            auto arena = std::move(jobs_.front());
            jobs_.pop_front();
            lock.unlock();
            arena->helpers.serve();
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

    std::mutex mutex_; // guards all below
    std::condition_variable changed_;
    std::deque<std::shared_ptr<Arena>> jobs_;
    std::list<std::thread> running_;
    std::thread finished_;
    std::size_t idle_ = 0;
    bool ending_ = false;
};
Threads& threads = *new Threads;

} // namespace

int HelperThreads::wanted() const {
    return std::min({callers_, arena_.concurrency + int(callers_inside_.size()), arena_.slots});
}

void HelperThreads::add(int callers, const ThreadContext* inside) {
    std::lock_guard lock(mutex_);
    callers_ += callers;
    if (inside)
        ++callers_inside_[inside];
    for (; serving_ < wanted(); ++serving_)
        threads.send_to(arena_.shared_from_this());
}

void HelperThreads::remove(int callers, const ThreadContext* inside) {
    if (stopped())
        return;
    std::lock_guard lock(mutex_);
    callers_ -= callers;
    if (inside && --callers_inside_[inside] == 0)
        callers_inside_.erase(inside);
    if (serving_ > wanted())
        waiters_.wake();
}

int HelperThreads::others_idle_inside(const ThreadContext& thread) {
    std::lock_guard lock(mutex_);
    return static_cast<int>(callers_inside_.size() - callers_inside_.count(&thread));
}

bool HelperThreads::should_leave() {
    std::lock_guard lock(mutex_);
    if (serving_ <= wanted() && !stopped())
        return false;
    --serving_;
    return true;
}

void HelperThreads::serve() {
    Parker parker;
    WaitList::Entry for_leaving(waiters_, parker);
    while (!should_leave()) {
        std::optional<WaitList::Entry> for_slot(std::in_place, arena_.observer().slot_waiters,
                                                parker);
        bool served = arena_.try_execute(no_isolation, [&] {
            for_slot.reset();
            while (!should_leave())
                parker.run_tasks();
        });
        if (served)
            return;
        if (arena_.observer().threads_inside() >= arena_.slots)
            parker.sleep(std::nullopt);
    }
}

HelperRequest::HelperRequest(std::shared_ptr<Arena> requests, int threads,
                             const ThreadContext* caller_inside)
    : arena(std::move(requests)), threads_(threads), caller_inside_(caller_inside) {
    arena->helpers.add(threads_, caller_inside_);
}

HelperRequest::~HelperRequest() { arena->helpers.remove(threads_, caller_inside_); }

std::unique_ptr<HelperRequest> HelperRequest::for_caller(std::shared_ptr<Arena> arena) {
    const ThreadContext& thread = ThreadContext::here();
    // Counted before the check, so that of two callers at least one sees the other.
    auto counted = std::make_unique<HelperRequest>(
        arena, 0, thread.slots_held(arena->observer()) ? &thread : nullptr);
    arena->require_free_slot();
    return std::make_unique<HelperRequest>(std::move(arena), 1, counted->caller_inside_);
}

void end_helper_threads() { threads.end_all(); }

} // namespace pytbbobs
