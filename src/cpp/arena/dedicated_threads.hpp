// The threads of a dedicated arena. They serve no other arena, and keep their slots while idle.
//
// All the native arena's slots are reserved, so oneTBB sends it no worker, and this class hands the
// slots out instead. A *worker* holds one of the worker slots from its start to its end. A *helper*
// borrows a reserved slot, only while a HelperRequest asks for one.
//
// New work wakes every thread that sleeps in oneTBB's wait. So idle threads are parked outside it,
// and woken singly, one for each task that has no thread yet.
//
// A thread inherits its niceness from the one that starts it, and cannot get a lower one back. So
// the arena's creator starts a *standby* thread, which does nothing until it is needed. It then
// starts the next standby before it runs any of the user's code.
#pragma once

#include "arena/arena_observer.hpp"
#include "arena/limits.hpp"

#include <oneapi/tbb/task_arena.h>

#include <string>

namespace pytbbobs {

class DedicatedThreads final : public permits::User,
                               public std::enable_shared_from_this<DedicatedThreads> {
  public:
    // Ends the threads when it goes. The threads themselves keep the object alive until then.
    class Owner {
      public:
        // Raises if the OS refuses the standby thread.
        explicit Owner(std::size_t stack_size);
        Owner(Owner&&) = default;
        ~Owner();
        DedicatedThreads* get() const { return threads_.get(); }

      private:
        std::shared_ptr<DedicatedThreads> threads_;
    };

    struct Settings {
        std::shared_ptr<tbb::task_arena> native;
        ArenaObserver* observer;
        int concurrency, reserved_slots, slots;
        std::string name;
    };

    explicit DedicatedThreads(std::size_t stack_size);
    ~DedicatedThreads();
    // Those of the arena's creator, unless its constraints have replaced them.
    std::vector<int> cpus();

    // Called once, before any of the calls below.
    void set_arena(Settings settings);

    // Each task is announced before oneTBB gets it. It is then either counted off when it starts,
    // by a RunningTask, or when it has ended, if it is one of oneTBB's own.
    void on_task_submitted() noexcept;
    void on_task_taken() noexcept;
    class RunningTask;

    // Runs `call` in the arena on this thread, which has been given a slot.
    template <class Call> void enter(ThreadContext::Assignment slot, Call&& call) {
        ThreadContext& thread = ThreadContext::here();
        const Frame* frame = thread.frame;
        // oneTBB's search can miss the free slot while others move, and then makes a task of the
        // call.
        for (bool entered = false; !entered; thread.assigned_slot.reset()) {
            thread.assigned_slot = slot;
            arena_.native->execute([&] {
                if ((entered = thread.is_current_at(frame)))
                    call();
            });
        }
    }
    bool include_this_thread() const { return this_threads_owner == this; }

    void set_helpers(int wanted) noexcept;
    // For a user's thread. Empty if all reserved slots are taken.
    std::optional<int> take_reserved_slot();
    void release_reserved_slot(int index) noexcept;
    bool has_reserved_slot();
    // Whether there is a thread, or one is on its way.
    bool can_make_progress();
    // Whether a task is waiting, and no thread is on its way to it.
    bool are_all_busy();
    // Whether anything else could use a thread that is running a task. Takes no lock.
    bool are_wanted_elsewhere() const { return unserved_ > 0 || permits::limited(); }

    // From now on each thread ends as soon as there is nothing for it to do.
    void end() noexcept;
    bool have_ended();
    // Brief, once have_ended().
    void join();
    WaitList endings;
    // Such threads have only their exit hooks and thread-local objects left to finish.
    static bool others_outlive_their_arena();

    // `announce(name, number)` is called attached on each new thread. What it returns is called
    // when that thread ends.
    static void set_announcer(Ref announce);

  private:
    struct Thread;

    void retry() override;

    // These are called under the lock.
    void wake_threads(bool first_in_queue = false);
    void activate_for_unserved(bool first_in_queue);
    bool may_add_helper() const;
    int permits_lent() const;
    bool grant_permit(bool first_in_queue, bool& lent);
    void activate(Thread& thread, bool is_worker, bool lent);
    bool must_stop(const Thread& thread) const;
    bool try_deactivate(Thread& thread);
    bool start_standby();
    void dismiss_standby();

    void forget_parents_threads();
    void count_off_thread();

    // These are run by the threads.
    static bool stand_by(Thread& self);
    bool try_return_to_standby(Thread& self);
    void run(Thread& self);
    void serve(Thread& self);
    void run_tasks_while_active(Thread& self);
    void spin_briefly(Thread& self);
    bool await_activation(Thread& self);

    static inline thread_local const DedicatedThreads* this_threads_owner = nullptr;
    const std::size_t stack_size_;
    Settings arena_{};
    bool has_lost_owner_ = false;

    // Tasks that have not started, less the threads that are awake and looking for one.
    alignas(64) std::atomic<int> unserved_{0};
    // False while there is certainly no thread to wake, which spares a busy arena the lock.
    alignas(64) std::atomic<bool> can_wake_{true};
    std::atomic<bool> ending_{false};
    std::atomic<int> live_{0};
    std::atomic<int> spinning_{0};

    std::mutex mutex_; // guards all below, each Thread's members
    ThreadAttributes attributes_;
    std::vector<Thread*> threads_; // past standby, and not ended
    std::vector<Thread*> parked_workers_, parked_helpers_;
    std::shared_ptr<Thread> standby_;
    bool standby_coming_ = false;
    pid_t process_;
    std::vector<std::shared_ptr<Thread>> unjoined_;
    SlotIndexes worker_slots_, reserved_slots_;
    int helpers_wanted_ = 0, helpers_active_ = 0, lent_ = 0, named_ = 0;
};

// Spans one task of a dedicated arena, on whichever thread runs it.
class DedicatedThreads::RunningTask {
  public:
    // Does nothing for null, which stands for a shared arena.
    explicit RunningTask(DedicatedThreads* threads) noexcept {
        if (threads)
            start(*threads);
    }
    ~RunningTask() {
        if (thread_)
            finish();
    }
    RunningTask(const RunningTask&) = delete;

  private:
    friend class DedicatedThreads;
    void start(DedicatedThreads& threads) noexcept;
    void finish() noexcept;

    // This thread, while it is a dedicated one that is looking for a task.
    static thread_local Thread* looking;
    Thread* thread_ = nullptr;
};

} // namespace pytbbobs
