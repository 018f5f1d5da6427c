// The two ends of a segment, which is a run of pipeline stages that each give at most one item for
// one. The input numbers items and spends a token on each, as in oneTBB's parallel_pipeline. The
// output puts them back in order, and returns the token when one is taken.
//
// The graph's queue lock guards both.
#pragma once

#include "flow/dispatch/body_node.hpp"

namespace pytbbobs {

class SegmentOutput;

class SegmentInput final : public SourceNode {
  public:
    // An iterator yields `not_ready` when it has nothing yet. The output upstream then resumes it.
    SegmentInput(Graph& graph, const BodySettings& settings, std::int64_t tokens, Ref not_ready);

    // Reads the iterator on the calling thread, instead of start(), until it or this node ends.
    void read_on_this_thread(Ref iterator);
    bool is_reading() const { return reading_.load(); }
    void stop();
    // Has an iterator that was not ready asked again.
    void wake();
    // Sends on the result of an asynchronous body.
    static void complete(BodyNode& stage, Item item);

    Outcome run(Item& item, BodyRunner& runner) override;
    bool has_work() const override { return tokens_ > 0 && SourceNode::has_work(); }
    void finish(Outcome outcome, Item& output, QueueLock& lock) override;

  private:
    friend class SegmentOutput;
    void return_token(QueueLock& lock);
    bool is_exhausted() const { return state_ == State::ended && running == 0; }
    bool await_token();
    void send(Item& item, Outcome outcome, Ticks start);

    PyObject* const not_ready_;
    std::int64_t tokens_;
    std::uint64_t sent_ = 0;
    SegmentOutput* end_ = nullptr;
    Notifier token_returned_;
    std::atomic<bool> reading_{false};
};

class SegmentOutput final : public Node, public Input, public ItemReceiver {
  public:
    SegmentOutput(Graph& graph, SegmentInput& input, bool ordered);
    void resume_when_ready(SegmentInput& next) { next_ = &next; }

    // Null at the end, or once the graph is cancelled. A failure is raised in its turn.
    Ref next();
    // As next(), but returns `not_ready` at once, and then calls `callback`, if any, when ready.
    Ref poll(Ref not_ready, PyObject* callback);

    // Lets go of the items that a cancelled run left.
    void discard();

    void push(Item&& item, QueueLock& lock) override;
    ItemReceiver* item_receiver() override { return this; }
    bool offer(const Message&) override { return false; }
    void reset(std::vector<Item>& discarded) override { items_.move_into(discarded); }
    int traverse(visitproc visit, void* arg) const override;

  private:
    friend class SegmentInput;
    enum class Found { item, nothing_yet, end };
    Found take(Item& item);
    Item pop(QueueLock& lock);
    void changed(QueueLock& lock);
    bool has_next() const { return !items_.empty() && items_[0]; }
    bool is_finished() const { return input_.is_exhausted() && taken_ == input_.sent_; }

    SegmentInput& input_;
    const bool ordered_;
    RingBuffer items_;
    std::uint64_t taken_ = 0;
    SegmentInput* next_ = nullptr;
    Notifier ready_;
};

} // namespace pytbbobs
