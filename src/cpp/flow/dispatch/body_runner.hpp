// Calls bodies on one thread, one after another, and keeps the GIL and the context in between.
// Its user chooses the nodes: a RunnerTask, or a pipeline's consumer.
#pragma once

#include "flow/dispatch/body_node.hpp"
#include "python/context_vars.hpp"

namespace pytbbobs {

class BodyRunner {
  public:
    // `python` is null for a caller, which is attached throughout.
    BodyRunner(ReadyQueue& queue, ThreadContext& thread, LazyAttach* python,
               ContextScope& variables)
        : queue(queue), graph_(queue.all.graph), thread_(thread), python_(python),
          variables_(variables) {}

    // For bodies. False once the library has stopped.
    bool attach() { return !python_ || (*python_ ? static_cast<bool>(**python_) : attach_now()); }
    void detach() {
        variables_.leave();
        if (python_)
            python_->reset();
    }
    bool enter(PyObject* variables) { return variables_.enter(variables); }
    bool is_caller() const { return !python_; }

    // Runs a node that has been counted as running, and counts it off. If an output is left in
    // `item`, returns the one place that it is to go. A node that is returned with no item has
    // that in its queue, and is yet to be listed. Any other output has been sent along the edges.
    ItemReceiver* run(BodyNode& node, Item& item);

    // When the last body ended, which is when the next is taken to start.
    Ticks now() const { return now_; }
    Ticks last_duration() const { return last_duration_; }
    void restart_clock() { now_ = ticks(); }

    ReadyQueue& queue;

  private:
    bool attach_now();
    ItemReceiver* route(BodyNode& node, Item& item, BodyNode::Outcome& outcome);
    BodyNode::Outcome call(BodyNode& node, Item& item, bool& counted);

    Graph& graph_;
    ThreadContext& thread_;
    LazyAttach* const python_;
    ContextScope& variables_;
    const std::uint32_t arena_id_ = queue.all.arena->observer().id;
    Ticks now_ = ticks();
    Ticks last_duration_ = 0;
};

inline ItemReceiver* BodyRunner::route(BodyNode& node, Item& item, BodyNode::Outcome& outcome) {
    bool skips_stages = item.kind() == Item::Kind::skipped || item.kind() == Item::Kind::failure;
    ItemReceiver* successor = skips_stages ? node.segment_output : node.output.item_receiver();
    if (item && !successor) {
        if (item.kind() == Item::Kind::shared || !node.is_sink()) {
            Graph::Deferral deferral(graph_, this);
            outcome = node.deliver(item);
        }
        item.clear();
    }
    return item ? successor : nullptr;
}

inline BodyNode::Outcome BodyRunner::call(BodyNode& node, Item& item, bool& counted) {
    std::int64_t waiting = node.backlog->get();
    bool had_input = static_cast<bool>(item);
    if (node.needs_python && !attach())
        return BodyNode::Outcome::end;
    trace::Call call(thread_.calls, node.id, arena_id_, now_);
    auto outcome = node.run(item, *this);
    // Counting out a range takes less time than reading the clock.
    bool is_counting = !had_input && item.kind() == Item::Kind::integer;
    Ticks end = is_counting && !trace::active() ? now_ : ticks();
    counted = (had_input || item) && node.counts_calls;
    if (counted && trace::active() && !stopped()) {
        call.exclude_until(now_);
        call.finish(end, is_caller() ? -1 : thread_.slot_index(),
                    std::max(waiting, node.backlog->get()));
    }
    last_duration_ = end - std::exchange(now_, end);
    return outcome;
}

inline ItemReceiver* BodyRunner::run(BodyNode& node, Item& item) {
    queue.request_task();
    bool had_input = static_cast<bool>(item), counted = false;
    auto outcome = call(node, item, counted);
    if (stopped()) {
        item.leak();
        return nullptr;
    }
    ItemReceiver* successor = route(node, item, outcome);
    // Once this call is counted off, the next one's output could get there first.
    if (QueueingNode* next = successor ? successor->queueing_node : nullptr;
        next && node.limit == 1 && next->limit == 1 && !graph_.is_pipeline) {
        std::lock_guard lock(next->mutex);
        next->enqueue(std::move(item));
    }
    bool exhausted;
    {
        NodeLock lock(node, this);
        node.counters.calls.add_locked(counted);
        node.counters.busy_ticks.add_locked(node.counts_calls ? last_duration_ : 0);
        if (counted)
            node.latencies.add_locked(last_duration_);
        --node.running;
        exhausted = !had_input && node.finish(outcome, item);
    }
    if (exhausted)
        node.on_exhausted(this);
    if (node.feeder) [[unlikely]]
        node.feeder->resume(this);
    return successor;
}

} // namespace pytbbobs
