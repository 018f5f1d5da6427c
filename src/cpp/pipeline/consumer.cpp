#include "pipeline/consumer.hpp"

#include "flow/dispatch/runner_task.hpp"

#include <algorithm>

namespace pytbbobs {
namespace {

// Under the GIL no second thread would help these stages either.
Ticks brief_stage() {
#ifdef Py_GIL_DISABLED
    return brief_body();
#else
    return 4 * brief_body();
#endif
}
constexpr std::int64_t calls_for_proof = 32;
// The longest that a result waits for others to join it.
constexpr double gathering_seconds = 0.0005;

} // namespace

Consumer::Consumer(Graph& graph, SegmentInput& source, SegmentOutput& output,
                   std::vector<const Node*> stages)
    : Node(graph), source_(source), output_(output), stages_(std::move(stages)) {}

[[gnu::flatten]] Ref Consumer::next() {
    ThreadContext& thread = ThreadContext::here();
    output_.on_result_asked_for();
    for (bool armed = false;;) {
        require_running();
        Item item;
        std::uint64_t notifications = output_.ready.notifications;
        // Inside a task, an execute() or a hook, a stage would run in the wrong place.
        bool runs = runs_stages_ && !thread.frame;
        bool gathers = gathers_ && !runs;
        Found found = runs ? take_or_run(item, thread) : output_.take(item, nullptr, gathers);
        // Reading the clock for every item would cost more than taking it.
        if (!runs && steps_++ % 16 == 0)
            review(ticks());
        if (found == Found::item)
            return output_.on_result_given(), output_.to_python(std::move(item));
        if (found == Found::end)
            return raise_pending_interrupt(), Ref();
        // The source's thread may have sent an item before the notifier was armed.
        if (found == Found::nothing_yet && (!runs || armed))
            await_items(notifications, gathers);
        armed = found == Found::nothing_yet && output_.ready.armed && !armed;
    }
}

inline Consumer::Found Consumer::take_or_run(Item& item, ThreadContext& thread) {
    Found found;
    Ticks now;
    graph.hold();
    {
        Frame frame(Frame::Kind::task, no_isolation, &graph);
        BodyRunner runner(source_.ready_queues.local(), thread, nullptr, variables_);
        if (source_.has_reader())
            expect_gil_handover(runner.now());
        found = output_.take_or_run(item, runner);
        now = runner.now();
        variables_.suspend();
        if (!stopped())
            runner.queue.request_task();
    }
    if (!forked())
        graph.release();
    if (now - reviewed_at_ > 20 * microsecond)
        review(now);
    return found;
}

// While results come quickly, waking for each would take a CPU from the stages.
[[gnu::noinline]] void Consumer::await_items(std::uint64_t notifications, bool gathers) {
    if (gathers) {
        if (!output_.ready.sleep(notifications, after(gathering_seconds))) {
            gathers_ = false;
            waits_until_gathering_ = 256;
        }
        return;
    }
    Ticks start = ticks();
    output_.ready.wait(notifications);
    if (waits_until_gathering_ > 0)
        --waits_until_gathering_;
    else
        gathers_ = ticks() - start < 100 * microsecond;
}

[[gnu::noinline]] void Consumer::review(Ticks now) {
    expect_gil_handover(now);
    // A loop that comes back this often keeps the claim, whatever it does with its time.
    Ticks progress = std::min(now - std::exchange(reviewed_at_, now), 100 * microsecond);
    if (stopped())
        return;
    judge_stages();
    if (!runs_stages_ || graph.cancelled() || ThreadContext::here().frame)
        return;
    ReadyQueue& queue = source_.ready_queues.local();
    queue.served_at.store(now, std::memory_order_relaxed);
    queue.claim(source_.component.root(), this, now, progress, true);
    if (now - let_others_run_at_ > time_slice() / 2)
        let_others_run();
}

void Consumer::judge_stages() {
    std::int64_t calls = -calls_judged_, busy = -busy_judged_;
    for (const Node* stage : stages_) {
        calls += stage->counters.calls.get();
        busy += stage->counters.busy_ticks.get();
    }
    if (calls < calls_for_proof && busy < calls_for_proof * brief_stage())
        return;
    calls_judged_ += calls;
    busy_judged_ += busy;
    // One slow sample may only mean that the OS took the CPU away.
    brief_samples_ = std::clamp(brief_samples_ + (busy < calls * brief_stage() ? 1 : -1), 0, 4);
    bool brief = brief_samples_ > 0 && !source_.ready_queues.arena->observer().was_ever_observed();
    if (std::exchange(runs_stages_, brief) == brief)
        return;
    source_.item_read = brief ? &output_.ready : nullptr;
    if (!brief)
        ReadyQueue::end_claim(source_.component.root());
}

// Stages written in C, under a loop written in C, would never give up the GIL or notice Ctrl-C.
void Consumer::let_others_run() {
    {
        Detached detached;
    }
    run_deferred_frees();
    poll_signals();
    let_others_run_at_ = ticks();
    raise_pending_interrupt();
}

int Consumer::traverse(visitproc visit, void* arg) const {
    Py_VISIT(variables_.copy());
    return 0;
}

} // namespace pytbbobs
