#include "flow/ports.hpp"

#include "flow/graph.hpp"

#include <algorithm>
#include <deque>

namespace pytbbobs {
namespace {

// A long chain of nodes without bodies would overflow the stack, so beyond this depth a send is
// left to the outermost one.
constexpr int deepest_send = 64;
thread_local int send_depth = 0;
thread_local std::deque<std::pair<Output*, Message>>* postponed_sends = nullptr;

} // namespace

void Node::count_drop() {
    if (graph.cancelled())
        return;
    if (counters.dropped.add(1) == 1)
        graph.note_first_drop();
    trace::record_instant({.kind = trace::Kind::drop, .node = id, .value = 1});
}

void Node::count_queued(std::int64_t change) {
    std::int64_t queued = counters.queued.add(change);
    trace::record_instant(
        {.kind = trace::Kind::depth, .node = id, .value = static_cast<std::int32_t>(queued)});
}

void Input::reoffer_refused() {
    if (refused_.load() && refused_.exchange(false))
        node.graph.when_unlocked([this] { wake_sources(); });
}

void Input::wake_sources() {
    std::vector<Edge*> edges;
    {
        std::lock_guard lock(mutex_);
        edges = edges_;
        if (edges.size() > 1)
            std::rotate(edges.begin(), edges.begin() + long(++first_to_wake_ % edges.size()),
                        edges.end());
    }
    for (Edge* edge : edges)
        edge->from.node.offer_again();
}

bool Output::send(const Message& message) {
    if (node.graph.cancelled())
        return false;
    if (send_depth >= deepest_send && delivery_ == Delivery::to_each) {
        if (!postponed_sends)
            postponed_sends = new std::remove_pointer_t<decltype(postponed_sends)>;
        postponed_sends->emplace_back(this, message);
        return true;
    }
    ++send_depth;
    bool accepted = deliver(message);
    if (send_depth == 1 && postponed_sends) {
        for (; !postponed_sends->empty(); postponed_sends->pop_front())
            postponed_sends->front().first->deliver(postponed_sends->front().second);
        delete std::exchange(postponed_sends, nullptr);
    }
    --send_depth;
    return accepted;
}

bool Output::deliver(const Message& message) {
    tbb::spin_rw_mutex::scoped_lock lock(mutex_, /*write=*/false);
    if (delivery_ == Delivery::until_taken)
        has_value_ = true;
    std::size_t accepted = 0;
    for (Edge* edge : edges_) {
        bool taken = edge->offer(message, delivery_ != Delivery::to_each);
        accepted += taken;
        if (taken && delivery_ == Delivery::to_first)
            return true;
        if (delivery_ == Delivery::until_taken &&
            std::exchange(edge->undelivered_, !taken && !edge->to.reserver()))
            node.count_drop();
    }
    if (delivery_ == Delivery::to_each || (delivery_ == Delivery::to_any && accepted))
        for (std::size_t refusal = accepted; refusal < edges_.size(); ++refusal)
            node.count_drop();
    return accepted > 0;
}

void Output::send_undelivered(const Message& message) {
    if (node.graph.cancelled())
        return;
    tbb::spin_rw_mutex::scoped_lock lock(mutex_, /*write=*/false);
    for (Edge* edge : edges_)
        if (edge->undelivered_ || edge->to.reserver())
            edge->undelivered_ = !edge->offer(message, true) && !edge->to.reserver();
}

void Output::forget_value() {
    std::lock_guard lock(mutex_);
    has_value_ = false;
    for (Edge* edge : edges_)
        if (std::exchange(edge->undelivered_, false))
            node.count_drop();
}

void Output::connect(Edge& edge) {
    {
        std::lock_guard lock(edge.to.mutex_);
        edge.to.edges_.push_back(&edge);
        ++edge.to.edge_count_;
    }
    std::lock_guard lock(mutex_);
    edge.connected_ = true;
    edge.undelivered_ = has_value_;
    edges_.push_back(&edge);
    edges_changed();
}

void Output::disconnect(Edge& edge) {
    {
        std::lock_guard lock(mutex_);
        edge.connected_ = false;
        std::erase(edges_, &edge);
        edges_changed();
    }
    std::lock_guard lock(edge.to.mutex_);
    std::erase(edge.to.edges_, &edge);
    --edge.to.edge_count_;
}

void Output::edges_changed() {
    item_receiver_ = edges_.size() == 1 ? edges_[0]->to.item_receiver() : nullptr;
    connected_ = !edges_.empty();
}

bool Edge::offer(const Message& message, bool source_keeps) {
    if (auto* port = to.reserver()) {
        if (source_keeps && !registered_.exchange(true))
            to.node.graph.when_unlocked([this, port] { offer_to(*port); });
        return false;
    }
    if (to.offer(message))
        return true;
    if (!source_keeps)
        return false;
    // Room made before the flag was set was announced to nobody, so look once more.
    to.refused_ = true;
    return to.offer(message);
}

bool Edge::reserve(Message& message) {
    return connected_ && !from.node.graph.cancelled() && from.node.try_reserve(message);
}

void Edge::on_forgotten() {
    registered_ = false;
    from.node.graph.when_unlocked([this] { from.node.offer_again(); });
}

} // namespace pytbbobs
