// Ports and edges.
//
// Messages are only ever pushed, so locks are taken from upstream to downstream. A port that
// refuses one remembers the edge, and has its source offer again when it has room. oneTBB's way,
// which reverses the edge, hides drops and lets a removed edge come back.
#pragma once

#include "flow/node.hpp"
#include "tbb_private/flow_nodes.hpp"

#include <oneapi/tbb/spin_rw_mutex.h>

#include <list>

namespace pytbbobs {

class ItemReceiver;
class Edge;
class QueueingNode;

class Input {
  public:
    explicit Input(Node& node) : node(node) { node.inputs.push_back(this); }
    Input(const Input&) = delete;
    virtual ~Input() = default;

    virtual bool offer(const Message& message) = 0;
    // Set if the port always accepts, and can take an Item without its being shared.
    virtual ItemReceiver* item_receiver() { return nullptr; }
    // Set if the port never accepts, and reserves from its sources instead.
    virtual tbb_private::Receiver<Message>* reserver() { return nullptr; }

    // Says that there is room. Refused sources offer again, in turn, until there is none. May be
    // called under locks.
    void reoffer_refused();
    bool has_refused() const { return has_refused_.load(); }
    int edge_count() const { return edge_count_.load(); }

    Node& node;

  private:
    friend class Edge;
    friend class Output;
    void remember_refusal(Edge& edge);
    void wake_source();

    std::atomic<int> edge_count_{0};
    std::atomic<bool> has_refused_{false};
    // These two are equal once the port has been found full since it last had room.
    std::atomic<unsigned> times_freed_{0}, full_at_{0};
    tbb::spin_mutex mutex_; // guards the list, which runs through the edges
    Edge *first_refused_ = nullptr, *last_refused_ = nullptr;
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
    void send_undelivered(const Message& message);
    void forget_value();

    // What one message makes ready is published when it has reached everything, highest priority
    // first. A thread could otherwise start on the first node that it reached.
    static bool is_sending();
    static void withhold(QueueingNode& node, Item&& item);

    ItemReceiver* item_receiver() const { return item_receiver_.load(std::memory_order_acquire); }
    bool connected() const { return connected_.load(std::memory_order_acquire); }

    void connect(Edge& edge);
    void disconnect(Edge& edge);

    Node& node;

  private:
    bool deliver(const Message& message);
    void edges_changed();

    const Delivery delivery_;
    // Guards edges_, and is held for reading during a send. With `until_taken` the node's own lock
    // keeps sends apart, so this also guards has_value_ and each edge's undelivered_.
    tbb::spin_rw_mutex mutex_;
    std::list<Edge*> edges_;
    bool has_value_ = false; // a new edge is to get it
    std::atomic<ItemReceiver*> item_receiver_{nullptr};
    std::atomic<bool> connected_{false};
};

// To a reserving join's port, an edge is the predecessor. It lasts until its graph is reset, so
// that the port may still hold it after it has been removed.
class Edge final : public tbb_private::Predecessor<Message> {
  public:
    Edge(Output& from, Input& to) : from(from), to(to) {}
    void reset();
    bool connected() const { return connected_.load(); }

    Output& from;
    Input& to;

  private:
    friend class Input;
    friend class Output;
    bool offer(const Message& message, bool source_keeps);

    bool reserve(Message& message) override;
    void end_reservation(bool consumed) override { from.node.end_reservation(consumed); }
    void on_forgotten() override;

    std::atomic<bool> connected_{false};
    std::atomic<bool> registered_{false};
    bool undelivered_ = false;
    std::list<Edge*>::iterator place_; // in its output's list
    bool refused_ = false;             // these two are under its input's lock
    Edge* next_refused_ = nullptr;
};

} // namespace pytbbobs
