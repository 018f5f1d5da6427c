// The oneTBB task that runs the bodies in a ReadyQueue, whose header explains the scheme.
#pragma once

#include "flow/dispatch/body_node.hpp"
#include "python/context_vars.hpp"

namespace pytbbobs {

class BodyRunner {
  public:
    // Gives oneTBB the queue's pending task.
    static void spawn_for(Graph& graph, ReadyQueue& ready_queue);

    // For bodies. False once the library has stopped.
    bool attach() { return python_ ? static_cast<bool>(*python_) : attach_now(); }
    void detach() {
        variables_.leave();
        python_.reset();
    }
    bool enter(PyObject* variables) { return variables_.enter(variables); }

  private:
    BodyRunner(Graph& graph, ReadyQueue& ready_queue, LazyAttach& python)
        : graph_(graph), queue_(ready_queue), python_(python) {}
    static auto task(Graph& graph, ReadyQueue& ready_queue);

    bool attach_now();
    void start();
    bool must_requeue();
    bool should_start();
    bool monitor_runners();
    void run_in(IsolationTag isolation);
    void run_bodies();
    BodyNode* run_one(BodyNode& node, Item& item);
    ItemReceiver* route(BodyNode& node, Item& item, BodyNode::Outcome& outcome);
    BodyNode* choose_next(Item& item, ItemReceiver* successor, bool yielding, QueueLock& lock);
    bool can_go_straight_to(const QueueingNode* next) const;
    BodyNode* take(Item& item, QueueLock& lock);
    void leave(QueueLock& lock);
    void account(BodyNode& node, Ticks end, bool counted);
    bool can_renew_slice() const;
    void renew_slice();
    bool should_yield(Ticks now);
    void free_garbage();

    Graph& graph_;
    ReadyQueue& queue_;
    LazyAttach& python_;
    ThreadContext& thread_ = ThreadContext::here();
    const Parker* const parker_ = Parker::innermost();
    ContextScope variables_;
    std::vector<Item> discarded_;
    Ticks slice_ends_ = 0;
    Ticks body_start_ = 0;
    int alternations_ = 0; // how often another runner finished a brief body between two of ours
    bool mostly_brief_ = false;
};

} // namespace pytbbobs
