// Gets shared arenas the workers that oneTBB leaves them without.
//
// When there are too few workers to go round, oneTBB gives the odd one to the oldest arena, for as
// long as that has work. So busy workers look now and then for an arena that has tasks and has had
// no worker. A private arena of high priority then makes oneTBB recall one, which visits the
// neglected arena for as long as that has waited. The number of workers stays within every limit.
//
// oneTBB also keeps only as many workers awake as arenas ask for. An arena with no task left asks
// for none, although workers may be blocked in its last ones, and another's request then wakes
// nobody. So while workers are in one arena and tasks wait in another, a watchdog thread looks for
// that, and has a private arena ask for the difference.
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
    void on_task_enqueued() noexcept;
    void on_task_started(bool by_worker) noexcept {
        unstarted_.add(-1);
        if (by_worker)
            look_for_neglected();
    }
    void on_task_finished() noexcept {
        if (!visitor_.empty() && is_visit_over())
            visitor_.wake();
    }

    // Whether a task is waiting in this arena, or in another that could use a worker.
    bool is_thread_wanted();

    // Called once a worker's entry has been counted.
    static void reconsider_watchdog() noexcept;
    // Once no arena is left, so that a fork finds the list unlocked.
    static void await_watchdog();

  private:
    using Arenas = std::vector<std::shared_ptr<Arena>>;

    void add_to_list() noexcept;
    static Arenas prune_list();
    static bool needs_watchdog();
    static void start_watchdog_if_needed() noexcept;
    static void run_watchdog();
    int workers_elsewhere() const;
    static void look_for_neglected() noexcept;
    bool wants_worker() const;
    bool is_neglected(Ticks now);
    void recall_worker(Ticks duration);
    void visit(Ticks duration);
    bool is_visit_over() const { return unstarted_.sum() <= 0 || ticks() > visit_ends_; }

    Arena& arena_;
    ShardedCount unstarted_;
    std::atomic<bool> listed_{false}, has_enqueued_{false}, visit_due_{false};
    std::atomic<Ticks> visit_ends_{0};
    WaitList visitor_;
    // These are under the list's lock.
    bool was_short_of_workers_ = false;
    Ticks without_worker_since_ = 0;
    unsigned worker_entries_seen_ = 0;
};

} // namespace pytbbobs
