#include "flow/ports.hpp"

#include "flow/dispatch/body_node.hpp"

#include <algorithm>
#include <deque>

namespace pytbbobs {
namespace {

// A long chain of nodes without bodies would overflow the stack, so beyond this depth a send is
// left to the outermost one.
constexpr int deepest_send = 64;

using Withheld = std::vector<std::pair<QueueingNode*, Item>>;

// The sends that this thread is inside. The lists are made only when they are needed.
struct Sending {
    int depth;
    std::deque<std::pair<Output*, Message>>* postponed;
    Withheld* withheld;
};
thread_local Sending sending{};

[[gnu::noinline]] void publish_withheld(const Graph& graph) {
    std::unique_ptr<Withheld> withheld(std::exchange(sending.withheld, nullptr));
    std::ranges::stable_sort(*withheld, std::greater(),
                             [](const auto& entry) { return entry.first->priority; });
    for (auto& [node, item] : *withheld)
        node->publish(std::move(item), Graph::Deferral::runner_of(graph));
}

} // namespace

void Node::count_drop() {
    if (graph.cancelled())
        return;
    if (counters.dropped.add(1) == 1)
        graph.first_drops.add(*this);
    trace::record_instant({.kind = trace::Kind::drop, .node = id, .value = 1});
}

void Node::count_failure() {
    counters.failures.add(1);
    trace::record_instant({.kind = trace::Kind::failure, .node = id});
}

void Node::count_queued(std::int64_t change) {
    std::int64_t queued = counters.queued.add(change);
    trace::record_instant(
        {.kind = trace::Kind::depth, .node = id, .value = static_cast<std::int32_t>(queued)});
}

[[gnu::noinline]] void Input::reoffer_refused() {
    if (!has_refused_.load())
        return;
    ++times_freed_;
    node.graph.when_unlocked([this] { wake_source(); });
}

void Input::remember_refusal(Edge& edge) {
    std::lock_guard lock(mutex_);
    if (std::exchange(edge.refused_, true))
        return;
    (last_refused_ ? last_refused_->next_refused_ : first_refused_) = &edge;
    last_refused_ = &edge;
    has_refused_ = true;
}

// Waking them all would cost each message a refusal for each source.
void Input::wake_source() {
    Edge* edge;
    {
        std::lock_guard lock(mutex_);
        if (!(edge = first_refused_))
            return;
        edge->refused_ = false;
        if (!(first_refused_ = std::exchange(edge->next_refused_, nullptr))) {
            last_refused_ = nullptr;
            has_refused_ = false;
        }
    }
    // The source may have nothing left. A buffer offers from a task, which runs before this one.
    if (has_refused_)
        node.graph.in_a_task([this] {
            if (full_at_ != times_freed_)
                wake_source();
        });
    edge->from.node.offer_again();
}

bool Output::is_sending() { return sending.depth > 0; }

void Output::withhold(QueueingNode& node, Item&& item) {
    if (!sending.withheld)
        sending.withheld = new Withheld;
    sending.withheld->emplace_back(&node, std::move(item));
}

bool Output::send(const Message& message) {
    if (node.graph.cancelled())
        return false;
    auto& [depth, postponed, withheld] = sending;
    if (depth >= deepest_send && delivery_ == Delivery::to_each) {
        if (!postponed)
            postponed = new std::remove_pointer_t<decltype(postponed)>;
        postponed->emplace_back(this, message);
        return true;
    }
    ++depth;
    bool accepted = deliver(message);
    if (depth == 1 && postponed) {
        for (; !postponed->empty(); postponed->pop_front())
            postponed->front().first->deliver(postponed->front().second);
        delete std::exchange(postponed, nullptr);
    }
    // An overwrite node's values are kept in order by its lock, which is about to be let go.
    if (withheld && (depth == 1 || delivery_ == Delivery::until_taken))
        publish_withheld(node.graph);
    --depth;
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
    ++edge.to.edge_count_;
    std::lock_guard lock(mutex_);
    edge.connected_ = true;
    edge.undelivered_ = has_value_;
    edge.place_ = edges_.insert(edges_.end(), &edge);
    edges_changed();
}

void Output::disconnect(Edge& edge) {
    std::lock_guard lock(mutex_);
    edge.connected_ = false;
    edges_.erase(edge.place_);
    edges_changed();
    --edge.to.edge_count_;
}

void Output::edges_changed() {
    item_receiver_ = edges_.size() == 1 ? edges_.front()->to.item_receiver() : nullptr;
    connected_ = !edges_.empty();
}

void Edge::reset() {
    registered_ = undelivered_ = refused_ = to.has_refused_ = false;
    next_refused_ = to.first_refused_ = to.last_refused_ = nullptr;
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
    // Room made before the edge was remembered was announced to nobody, so look once more.
    to.remember_refusal(*this);
    unsigned times_freed = to.times_freed_;
    if (to.offer(message))
        return true;
    to.full_at_ = times_freed;
    return false;
}

bool Edge::reserve(Message& message) {
    return connected_ && !from.node.graph.cancelled() && from.node.try_reserve(message);
}

void Edge::on_forgotten() {
    registered_ = false;
    from.node.graph.when_unlocked([this] { from.node.offer_again(); });
}

} // namespace pytbbobs
