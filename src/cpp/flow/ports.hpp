// Ports and edges.
//
// Messages are only ever pushed, so locks are taken from upstream to downstream. A port that
// refuses one remembers it, and has its sources offer again when it has room. oneTBB's way, which
// reverses the edge, hides drops and lets a removed edge come back.
#pragma once

#include "flow/node.hpp"

#include <oneapi/tbb/flow_graph.h>
#include <oneapi/tbb/spin_rw_mutex.h>

namespace pytbbobs {

class Direct;
class Edge;

class Input {
  public:
    explicit Input(Node& node) : node(node) { node.inputs.push_back(this); }
    Input(const Input&) = delete;
    virtual ~Input() = default;

    virtual bool offer(const Message& message) = 0;
    // Set if the port always accepts, and can take an Item without its being shared.
    virtual Direct* direct() { return nullptr; }
    // Set if the port never accepts, and reserves from its sources instead.
    virtual tbb::flow::receiver<Message>* reserver() { return nullptr; }

    // Has the sources offer again, if any was refused. May be called under locks.
    void announce_room();
    int edge_count() const { return edge_count_.load(); }

    Node& node;

  private:
    friend class Edge;
    friend class Output;
    void wake_sources();

    std::atomic<bool> refused_{false};
    std::atomic<int> edge_count_{0};
    tbb::spin_mutex mutex_;
    std::vector<Edge*> edges_;
    std::size_t first_to_wake_ = 0;
};

class Output {
  public:
    enum class Delivery {
        to_each,     // a refusal is a drop
        to_any,      // the node keeps the message if all refuse; otherwise a refusal is a drop
        to_first,    // one successor gets it, or the node keeps it
        until_taken, // the node keeps it for each successor that refuses, until it is replaced
    };

    Output(Node& node, Delivery delivery) : node(node), delivery_(delivery) {
        node.outputs.push_back(this);
    }
    Output(const Output&) = delete;

    // Whether any successor accepted.
    bool send(const Message& message);
    // For `until_taken`: to the successors that have not had it yet.
    void send_owed(const Message& message);
    void forget_value();

    Direct* direct() const { return direct_.load(std::memory_order_acquire); }
    bool connected() const { return connected_.load(std::memory_order_acquire); }

    void connect(Edge& edge);
    void disconnect(Edge& edge);

    Node& node;

  private:
    bool deliver(const Message& message);
    void edges_changed();

    const Delivery delivery_;
    tbb::spin_rw_mutex mutex_;
    std::vector<Edge*> edges_;
    bool has_value_ = false; // a new edge is owed it
    std::atomic<Direct*> direct_{nullptr};
    std::atomic<bool> connected_{false};
};

// To a reserving join's port, an edge is the predecessor. It lasts until its graph is reset, so
// that the port may still hold it after it has been removed.
class Edge final : public tbb::flow::sender<Message> {
  public:
    Edge(Output& from, Input& to) : from(from), to(to) {}
    void reset() { registered_ = owed_ = false; }
    bool connected() const { return connected_.load(); }

    Output& from;
    Input& to;

  private:
    friend class Output;
    bool offer(const Message& message, bool source_keeps);

    bool try_reserve(Message& message) override;
    bool try_release() override;
    bool try_consume() override;
    bool register_successor(successor_type&) override;
    bool remove_successor(successor_type&) override { return true; }

    std::atomic<bool> connected_{false};
    std::atomic<bool> registered_{false};
    bool owed_ = false;
};

// The single successor of a oneTBB node, which hands what it gets to `forward`.
template <class Value, class Forward> class Successor final : public tbb::flow::receiver<Value> {
  public:
    Successor(tbb::flow::graph& graph, Forward forward) : graph_(graph), forward_(forward) {}

  private:
    tbb::detail::d2::graph_task* try_put_task(const Value& value) override {
        return forward_(value) ? tbb::detail::d2::SUCCESSFULLY_ENQUEUED : nullptr;
    }
    tbb::flow::graph& graph_reference() const override { return graph_; }

    tbb::flow::graph& graph_;
    Forward forward_;
};

} // namespace pytbbobs
