// The bases of nodes that have a body. A subclass supplies run(); a BodyRunner decides when it is
// called, and passes on the result.
#pragma once

#include "flow/dispatch/ring_buffer.hpp"
#include "flow/graph.hpp"

namespace pytbbobs {

struct BodySettings {
    std::shared_ptr<Arena> arena; // null for the graph's
    std::size_t concurrency;      // zero for unlimited
    int priority;
    bool rejecting;
    Ref variables; // the contextvars.Context of the code that built the node
    // Takes the message and the exception. In a pipeline it returns the exception to pass on, or
    // None to discard the item.
    Ref on_failure;
};

class BodyNode : public Node {
  public:
    // `pause` and `end` are for nodes that make their own messages.
    enum class Outcome { done, pause, end };

    BodyNode(Graph& graph, const BodySettings& settings, bool needs_python,
             Output::Delivery delivery = Output::Delivery::to_each);

    // Replaces the item with the node's output, or clears it. The thread is attached if
    // `needs_python`.
    virtual Outcome run(Item& item, BodyRunner& runner) = 0;
    // For an output that cannot go straight into one successor's queue.
    virtual Outcome deliver(Item& item);
    virtual bool is_sink() const { return !output.connected(); }
    void reoffer_refused();

    // These are called under the queue lock.
    virtual bool has_work() const = 0;
    virtual bool will_attach() const { return needs_python; }
    virtual Item take() = 0;
    virtual void finish(Outcome, Item& /*output*/, QueueLock&) {} // for sources
    virtual void discard(std::vector<Item>& discarded) = 0;
    bool can_run() const { return running < limit && has_work(); }

    // Hands the pending Python exception to the failure handler, and replaces the item.
    void fail(Item& item);

    ReadyQueue& ready_queue;
    const std::size_t limit;
    const int priority;
    const bool rejects;
    const bool needs_python;
    PyObject* const variables;
    Output output;
    // In a pipeline (see pipeline/segment.hpp): where skipped items and failures go, past later
    // stages.
    ItemReceiver* segment_output = nullptr;

    // Under the queue lock.
    std::size_t running = 0;
    bool in_ready_queue = false;

  private:
    PyObject* const on_failure_;
};

// Runs its body on each message that it is sent.
class QueueingNode : public BodyNode, public Input, public ItemReceiver {
  public:
    QueueingNode(Graph& graph, const BodySettings& settings, bool needs_python)
        : BodyNode(graph, settings, needs_python), Input(static_cast<Node&>(*this)) {
        queueing_node = this;
    }

    bool offer(const Message& message) override;
    ItemReceiver* item_receiver() override { return rejects ? nullptr : this; }
    void push(Item&& item, QueueLock& lock) final;

    bool has_work() const final { return !queue_.empty(); }
    Item take() final {
        counters.queued.add_locked(-1);
        return queue_.pop();
    }

    void discard(std::vector<Item>& discarded) final;

  protected:
    ReadyQueue* own_queue() const;

  private:
    RingBuffer queue_;
};

// Makes its own messages, one at a time.
class SourceNode : public BodyNode {
  public:
    // A range is counted out natively, so that it can feed native bodies without the GIL.
    struct Counting {
        std::int64_t next, step, left;
    };

    SourceNode(Graph& graph, const BodySettings& settings)
        : BodyNode(graph, settings, false, Output::Delivery::to_any) {}
    // Does nothing if the node has been started since the last reset.
    void start(Ref iterator, std::optional<Counting> counting);

    bool has_work() const override { return state_ == State::open; }
    bool will_attach() const final { return !counting_; }
    Item take() final {
        resumed_ = false;
        return {};
    }
    void finish(Outcome outcome, Item& output, QueueLock& lock) override;
    void discard(std::vector<Item>&) final { state_ = State::ended; }
    // Ends a pause, even one that the running body is only about to report.
    void resume(QueueLock& lock);

    void reset(std::vector<Item>& discarded) override;
    int traverse(visitproc visit, void* arg) const override;

  protected:
    enum class State { unstarted, open, paused, ended };
    Outcome read(Item& item, BodyRunner& runner);

    State state_ = State::unstarted;

  private:
    bool resumed_ = false;
    Ref iterator_;
    std::optional<Counting> counting_;
};

inline void QueueLock::request_runner(ReadyQueue& ready_queue) {
    if (!std::exchange(ready_queue.has_pending_task, true))
        requested_[request_count_++] = &ready_queue;
}

inline void QueueLock::update(BodyNode& node) {
    if (node.in_ready_queue || !node.can_run())
        return;
    node.in_ready_queue = true;
    auto& ready = node.ready_queue.ready;
    // The latest of equals runs first, so a message moves on while it is still in the cache.
    // Sources have the lowest priority, and take turns.
    auto place = ready.end();
    while (place != ready.begin() && (place[-1]->priority > node.priority || node.priority < 0))
        --place;
    if (place == ready.end())
        ready.push_back(&node);
    else
        ready.insert(place, &node);
    if (&node.ready_queue != own_queue_)
        request_runner(node.ready_queue);
}

} // namespace pytbbobs
