// Threads that sit in oneTBB's wait for callers that must not run tasks themselves. They make
// timed waits, awaits and pipelines progress in an arena that gets no worker.
#pragma once

#include "runtime/waiter.hpp"

#include <memory>

namespace pytbbobs {

class Arena;

class StandIns {
  public:
    explicit StandIns(Arena& arena) : arena_(arena) {}
    // `inside` counts the callers that hold a slot while they are idle.
    void adjust(int callers, int inside);
    // Run by a stand-in thread.
    void serve();

  private:
    int wanted() const;
    bool dismissed();

    Arena& arena_;
    std::mutex mutex_;
    int callers_ = 0;
    int callers_inside_ = 0;
    int serving_ = 0;
    WaitList waiters_;
};

// Keeps stand-ins in an arena for as long as it lives.
class Attendance {
  public:
    Attendance(std::shared_ptr<Arena> arena, int threads, bool caller_inside);
    ~Attendance();
    Attendance(const Attendance&) = delete;
    // For this thread, which is about to block. Raises if it leaves no slot.
    static std::unique_ptr<Attendance> for_caller(std::shared_ptr<Arena> arena);

    const std::shared_ptr<Arena> arena;

  private:
    const int threads_;
    const bool caller_inside_;
};

// Ends the idle stand-in threads, for finalize(). Blocks.
void end_stand_in_threads();

} // namespace pytbbobs
