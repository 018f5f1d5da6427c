// Nodes that call Python: function, multifunction, async, continue and input nodes.
#pragma once

#include "flow/dispatch/body_node.hpp"

namespace pytbbobs {

class CallNode : public QueueingNode {
  public:
    enum class Style {
        map,          // sends on what the body returns
        consume,      // the body does its own sending
        filter,       // in a pipeline: sends on the message, or skips it
        asynchronous, // the body also gets the position, and the result comes later
        no_argument,  // for continue nodes
    };

    CallNode(Graph& graph, const BodySettings& settings, Ref body, Style style)
        : QueueingNode(graph, settings, true), body_(std::move(body)), style_(style) {
        counts_calls = style != Style::asynchronous;
    }
    Outcome run(Item& item, BodyRunner& runner) final;
    void forget_body(std::vector<Item>& discarded) final {
        discarded.emplace_back(std::exchange(body_, Ref::borrow(Py_None)));
    }
    int traverse(visitproc visit, void* arg) const final {
        Py_VISIT(body_.get());
        return 0;
    }

  private:
    Ref call_body(const Item& item) const;

    Ref body_;
    const Style style_;
};

class ContinueNode final : public CallNode {
  public:
    ContinueNode(Graph& graph, const BodySettings& settings, Ref body, int extra_signals)
        : CallNode(graph, settings, std::move(body), Style::no_argument),
          extra_signals_(extra_signals) {}

    bool offer(const Message&) override;
    ItemReceiver* item_receiver() override { return nullptr; }
    void reset(std::vector<Item>&) override { signals_ = 0; }

  private:
    const int extra_signals_;
    int signals_ = 0; // under the node's lock
};

// Holds one message while no successor will have it.
class InputNode final : public SourceNode {
  public:
    InputNode(Graph& graph, const BodySettings& settings) : SourceNode(graph, settings) {
        graph.add_reader(*this);
    }

    Outcome run(Item& item, BodyRunner& runner) override { return read(item, runner); }
    Outcome deliver(Item& item) override;
    bool is_sink() const override { return false; }

    void offer_again() override;
    bool try_get(Message& message) override;
    bool try_reserve(Message& message) override;
    void end_reservation(bool consumed) override;
    void reset(std::vector<Item>& discarded) override;

  private:
    void read_next();

    tbb::spin_mutex mutex_; // guards the next two
    Message held_;
    bool reserved_ = false;
};

} // namespace pytbbobs
