// Threads that sit in oneTBB's wait for callers that must not run tasks themselves. They make
// timed waits, awaits and pipelines progress in an arena that gets no worker.
#pragma once

#include "runtime/waiter.hpp"

#include <map>
#include <memory>

namespace pytbbobs {

class Arena;
class Seat;

class StandIns {
  public:
    explicit StandIns(Arena& arena) : arena_(arena) {}
    // `inside` is the caller's thread, if it holds a slot while it is idle.
    void add(int callers, const Seat* inside);
    void remove(int callers, const Seat* inside);
    int others_idle_inside(const Seat& seat);
    // Run by a stand-in thread.
    void serve();

  private:
    int wanted() const;
    bool dismissed();

    Arena& arena_;
    std::mutex mutex_;
    int callers_ = 0;
    std::map<const Seat*, int> callers_inside_;
    int serving_ = 0;
    WaitList waiters_;
};

// Keeps stand-ins in an arena for as long as it lives.
class Attendance {
  public:
    Attendance(std::shared_ptr<Arena> arena, int threads, const Seat* caller_inside);
    ~Attendance();
    Attendance(const Attendance&) = delete;
    // For this thread, which is about to block. Raises if it leaves no slot.
    static std::unique_ptr<Attendance> for_caller(std::shared_ptr<Arena> arena);

    const std::shared_ptr<Arena> arena;

  private:
    const int threads_;
    const Seat* const caller_inside_;
};

// Ends the idle stand-in threads, for finalize(). Blocks.
void end_stand_in_threads();

} // namespace pytbbobs
