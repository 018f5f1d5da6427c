// Fairness between shared arenas.
//
// When there are too few workers to go round, oneTBB gives the odd one to the oldest arena, for as
// long as that has work. So busy workers look now and then for an arena that has tasks and has had
// no worker. A private arena of high priority then makes oneTBB recall one, which visits the
// neglected arena for as long as that has waited. The number of workers stays within every limit.
#pragma once

#include "platform/per_thread.hpp"
#include "python/parker.hpp"

namespace pytbbobs {

class Arena;

class WorkerSharing {
  public:
    explicit WorkerSharing(Arena& arena) : arena_(arena) {}
    ~WorkerSharing();

    void on_task_submitted() noexcept {
        unstarted_.add(1);
        if (!listed_.load())
            add_to_list();
    }
    // An enqueued task is owed a worker even in an arena that otherwise gets none.
    void on_task_enqueued() noexcept { has_enqueued_.store(true, std::memory_order_relaxed); }
    // Once it has been enqueued.
    void make_up_for_blocked_workers();
    void on_task_started(bool by_worker) noexcept {
        unstarted_.add(-1);
        if (has_asked_for_more_.load(std::memory_order_relaxed))
            has_asked_for_more_ = false;
        if (by_worker)
            look_for_neglected();
    }
    void on_task_finished() noexcept {
        if (!visitor_.empty() && is_visit_over())
            visitor_.wake();
    }

    // Whether a task is waiting in this arena, or in another that could use a worker.
    bool is_thread_wanted();

  private:
    void add_to_list() noexcept;
    static void look_for_neglected() noexcept;
    bool wants_worker() const;
    bool is_neglected(Ticks now);
    void recall_worker(Ticks duration);
    void visit(Ticks duration);
    bool is_visit_over() const { return unstarted_.sum() <= 0 || ticks() > visit_ends_; }

    Arena& arena_;
    ShardedCount unstarted_;
    std::atomic<bool> listed_{false}, has_enqueued_{false}, visit_due_{false};
    std::atomic<bool> has_asked_for_more_{false}; // since a task last started
    std::atomic<Ticks> visit_ends_{0};
    WaitList visitor_;
    // These two are under the list's lock.
    Ticks without_worker_since_ = 0;
    unsigned worker_entries_seen_ = 0;
};

} // namespace pytbbobs
