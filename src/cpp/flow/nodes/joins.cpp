#include "flow/nodes/joins.hpp"

#include <deque>

namespace pytbbobs {
namespace {

using Receiver = tbb_private::Receiver<Message>;

template <std::size_t, class Type> using Repeat = Type;

// Stands before an unused port of a reserving join.
struct AlwaysReady final : tbb_private::Predecessor<Message> {
    bool reserve(Message&) override { return true; }
    void end_reservation(bool) override {}
    void on_forgotten() override {}
};

template <class Policy, class Indexes> class Join;

// Only a few widths are compiled. The ports beyond those asked for are kept supplied.
template <class Policy, std::size_t... index>
class Join<Policy, std::index_sequence<index...>> final : public Node {
    using Tuple = std::tuple<Repeat<index, Message>...>;
    static constexpr bool reserving = std::is_same_v<Policy, tbb::flow::reserving>;

  public:
    Join(Graph& graph, std::size_t ports) : Node(graph) {
        for (std::size_t port = 0; port < ports; ++port)
            ports_.emplace_back(*this, port);
        build();
    }

    // A new edge makes oneTBB try to send.
    void offer_again() override {
        std::lock_guard lock(link_mutex_);
        tbb::flow::remove_edge(*native_, successor_);
        tbb::flow::make_edge(*native_, successor_);
    }

    bool try_get(Message& message) override {
        Tuple tuple;
        if (!native_->try_get(tuple))
            return false;
        message = pack(tuple);
        count_sent();
        return true;
    }

    void reset(std::vector<Item>&) override { build(); }

  private:
    struct Port final : Input {
        Port(Join& join, std::size_t position) : Input(join), join(join), position(position) {}
        bool offer(const Message& message) override {
            return !reserving && join.put(position, message);
        }
        Receiver* reserver() override { return reserving ? join.receivers_[position] : nullptr; }
        Join& join;
        const std::size_t position;
    };

    struct Send {
        Join* self;
        bool operator()(const Tuple& tuple) const {
            bool sent = self->output_.connected() && self->output_.send(self->pack(tuple));
            if (sent)
                self->count_sent();
            return sent;
        }
    };

    void build() {
        native_.emplace(graph.native);
        tbb::flow::make_edge(*native_, successor_);
        receivers_ = {&tbb::flow::input_port<index>(*native_)...};
        if constexpr (reserving)
            for (std::size_t unused = ports_.size(); unused < receivers_.size(); ++unused)
                always_ready_.offer_to(*receivers_[unused]);
    }

    bool put(std::size_t position, const Message& message) {
        count_queued(+1);
        counters.max_queued.raise_to(counters.queued.get());
        if (position == 0)
            for (std::size_t unused = ports_.size(); unused < receivers_.size(); ++unused)
                receivers_[unused]->try_put(message);
        return receivers_[position]->try_put(message);
    }

    Message pack(const Tuple& tuple) {
        std::vector<Message> parts{std::get<index>(tuple)...};
        parts.resize(ports_.size());
        return graph.store.tuple(std::move(parts));
    }

    void count_sent() {
        counters.calls.add(1);
        if (!reserving)
            count_queued(-std::ssize(ports_));
    }

    std::deque<Port> ports_;
    Output output_{*this, Output::Delivery::to_any};
    tbb_private::Successor<Tuple, Send> successor_{graph.native, {this}};
    AlwaysReady always_ready_;
    std::optional<tbb::flow::join_node<Tuple, Policy>> native_;
    std::array<Receiver*, sizeof...(index)> receivers_;
    tbb::spin_mutex link_mutex_; // guards the edge from native_ to successor_
};

template <class Policy> Node& add_with_policy(Graph& graph, std::size_t ports) {
    if (ports <= 2)
        return graph.add<Join<Policy, std::make_index_sequence<2>>>(ports);
    if (ports <= 4)
        return graph.add<Join<Policy, std::make_index_sequence<4>>>(ports);
    return graph.add<Join<Policy, std::make_index_sequence<max_join_ports>>>(ports);
}

} // namespace

Node& add_join(Graph& graph, bool reserving, std::size_t ports) {
    return reserving ? add_with_policy<tbb::flow::reserving>(graph, ports)
                     : add_with_policy<tbb::flow::queueing>(graph, ports);
}

} // namespace pytbbobs
