// Keeps waits from piling up on one stack.
//
// A wait runs whatever tasks oneTBB gives it. If each of those waits too, the stack grows with the
// amount of work. So once a few unrelated tasks are open on a thread, its wait takes only those of
// the work that it is waiting for, and those that this or the waiting task has started. It sets the
// others aside until it has seen all that are there, and then submits them again.
//
// The awaited work may need one of them, so a wait that gets nowhere does take one in the end. Each
// level waits twice as long for that as the one below.
#pragma once

#include "wait/work.hpp"

#include <functional>

namespace pytbbobs {

class TaskFilter {
  public:
    TaskFilter(const Work& awaited, Parker& parker) : awaited_(awaited), parker_(parker) {}
    TaskFilter(const TaskFilter&) = delete;

    // For the frame of a task that has just been taken, in a wait or not.
    static bool admits(Frame& task, const Work* submitter) {
        return !task.outer || admits_nested(task, submitter);
    }
    // For a task that was not admitted.
    static void set_aside(const Frame& task, std::function<void()> resubmit);

    // False if no task had been set aside.
    bool resubmit_all();
    // How long the wait should then keep away, so that other threads can take them.
    Deadline pause() const;

  private:
    static bool admits_nested(Frame& task, const Work* submitter);
    bool may_need(const Frame& task, const Work* submitter) const;
    bool is_out_of_patience(int depth) const;

    const Work& awaited_;
    Parker& parker_;
    std::vector<std::function<void()>> set_aside_;
    Deadline declining_since_, resubmit_by_;
};

} // namespace pytbbobs
