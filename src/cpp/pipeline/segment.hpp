// The two ends of a run of pipeline stages. The feeder numbers items and spends a credit on each;
// the outlet puts them back in order, and returns the credit when one is taken.
#pragma once

#include "flow/body_node.hpp"

namespace pytbbobs {

class Outlet;

class Feeder final : public SourceNode {
  public:
    // An iterator yields `starved` when it has nothing yet. Its own upstream outlet resumes it.
    Feeder(Graph& graph, const BodySettings& settings, std::int64_t credits, Ref starved);

    // Reads the iterator on the calling thread, instead of start(), until it or the feeder ends.
    void pump(Ref iterator);
    bool is_reading() const { return reading_.load(); }
    void stop();
    // Has a starved iterator asked again.
    void wake();
    // Sends on the result of a deferred body.
    static void complete(BodyNode& stage, Item item);

    Outcome run(Item& item, Runner& runner) override;
    bool has_work() const override { return credits_ > 0 && SourceNode::has_work(); }
    void finish(Outcome outcome, Item& output, QueueLock& lock) override;

  private:
    friend class Outlet;
    void refund(QueueLock& lock);
    bool is_spent() const { return state_ == State::ended && running == 0; }
    bool await_credit();

    PyObject* const starved_;
    std::int64_t credits_;
    std::uint64_t sent_ = 0;
    Outlet* end_ = nullptr;
    Doorbell credit_;
    std::atomic<bool> reading_{false};
};

class Outlet final : public Node, public Input, public Direct {
  public:
    Outlet(Graph& graph, Feeder& feeder, bool ordered);
    void resume_when_ready(Feeder& next) { next_ = &next; }

    // Null at the end, or once the graph is cancelled. A failure is raised in its turn.
    Ref next();
    // As next(), but returns `starved` at once, and then calls `callback`, if any, when ready.
    Ref poll(Ref starved, PyObject* callback);

    // Lets go of the items that a cancelled run left.
    void discard();

    void push(Item&& item, QueueLock& lock) override;
    Direct* direct() override { return this; }
    bool offer(const Message&) override { return false; }
    void reset(std::vector<Item>& trash) override { items_.move_into(trash); }
    int traverse(visitproc visit, void* arg) const override;

  private:
    friend class Feeder;
    enum class Found { item, nothing_yet, end };
    Found take(Item& item);
    Item pop(QueueLock& lock);
    void changed(QueueLock& lock);
    bool has_next() const { return !items_.empty() && items_[0]; }
    bool is_finished() const { return feeder_.is_spent() && taken_ == feeder_.sent_; }

    Feeder& feeder_;
    const bool ordered_;
    Ring items_;
    std::uint64_t taken_ = 0;
    Feeder* next_ = nullptr;
    Doorbell ready_;
};

} // namespace pytbbobs
