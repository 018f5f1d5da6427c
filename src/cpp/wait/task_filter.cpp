#include "wait/task_filter.hpp"

#include <algorithm>

namespace pytbbobs {
namespace {

using namespace std::chrono_literals;

constexpr int free_depth = 8;
constexpr Clock::duration first_patience = 50ms;
// With no task for this long, there are no more to see.
constexpr Clock::duration quiet_time = 500us;
constexpr Clock::duration shortest_pause = 200us, longest_pause = 20ms;

} // namespace

bool TaskFilter::admits_nested(Frame& task, const Work* submitter) {
    TaskFilter* filter = task.outer->filter;
    if (!filter || &filter->awaited_ != task.work) {
        int depth = task.unrelated_tasks++;
        bool runs_nothing = task.work->cancelled();
        if (depth >= free_depth && !runs_nothing &&
            !(filter && (filter->may_need(task, submitter) || filter->is_out_of_patience(depth))))
            return false;
    }
    if (filter) {
        filter->resubmit_all();
        filter->declining_since_.reset();
    }
    return true;
}

// More of the work that is already open here is just the next outer task, whoever started it.
bool TaskFilter::may_need(const Frame& task, const Work* submitter) const {
    return submitter && (submitter == &awaited_ || submitter == task.outer->submitter) &&
           task.thread.tasks_open(*task.work) == 1;
}

bool TaskFilter::is_out_of_patience(int depth) const {
    return declining_since_ &&
           passed(*declining_since_ + first_patience * (1 << std::min(depth - free_depth, 20)));
}

void TaskFilter::set_aside(const Frame& task, std::function<void()> resubmit) {
    TaskFilter* filter = task.outer->filter;
    if (!filter) { // the wait is another library's, and the task may come straight back
        resubmit();
        return std::this_thread::sleep_for(shortest_pause);
    }
    Clock::time_point now = Clock::now();
    filter->declining_since_ = filter->declining_since_.value_or(now);
    if (filter->set_aside_.empty())
        filter->resubmit_by_ = now + longest_pause;
    filter->set_aside_.push_back(std::move(resubmit));
    filter->parker_.set_alarm(std::min(now + quiet_time, *filter->resubmit_by_));
}

bool TaskFilter::resubmit_all() {
    if (set_aside_.empty())
        return false;
    // Once the library has stopped, what they hold is leaked.
    if (stopped())
        return new auto(std::move(set_aside_)), false;
    for (auto& resubmit : std::exchange(set_aside_, {}))
        resubmit();
    return true;
}

Deadline TaskFilter::pause() const {
    Clock::time_point now = Clock::now();
    return now + std::clamp((now - *declining_since_) / 4, shortest_pause, longest_pause);
}

} // namespace pytbbobs
