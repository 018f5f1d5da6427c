#include "flow/nodes/forwarding.hpp"

#include <deque>

namespace pytbbobs {
namespace {

struct SendTo {
    Output* output;
    bool operator()(const Message& message) const { return output->send(message); }
};

class Broadcast final : public Node, Input {
  public:
    explicit Broadcast(Graph& graph) : Node(graph), Input(static_cast<Node&>(*this)) {
        tbb::flow::make_edge(native_, successor_);
    }
    bool offer(const Message& message) override {
        counters.calls.add(1);
        return native_.try_put(message);
    }

  private:
    Output output_{*this, Output::Delivery::to_each};
    tbb_private::Successor<Message, SendTo> successor_{graph.native, {&output_}};
    tbb::flow::broadcast_node<Message> native_{graph.native};
};

class Indexer final : public Node {
  public:
    Indexer(Graph& graph, std::size_t ports) : Node(graph) {
        for (std::size_t index = 0; index < ports; ++index)
            ports_.emplace_back(*this, graph.store.share(Item(static_cast<std::int64_t>(index))));
    }

  private:
    struct Port final : Input {
        Port(Node& node, Message index) : Input(node), index(std::move(index)) {}
        bool offer(const Message& message) override {
            node.counters.calls.add(1);
            node.outputs[0]->send(node.graph.store.tuple({index, message}));
            return true;
        }
        const Message index;
    };
    Output output_{*this, Output::Delivery::to_each};
    std::deque<Port> ports_;
};

class Limiter final : public Node, Input {
  public:
    Limiter(Graph& graph, std::size_t threshold)
        : Node(graph), Input(static_cast<Node&>(*this)), threshold_(threshold) {
        build();
    }

    // The mutex hides oneTBB's refusals of one put while another is in progress.
    bool offer(const Message& message) override {
        std::lock_guard lock(mutex_);
        if (long long freed = freed_.exchange(0)) {
            native_->decrementer().try_put(freed);
            was_fed_ = true;
        }
        bool passed = native_->try_put(message);
        counters.calls.add_locked(passed);
        passed_ += passed;
        return passed;
    }
    void offer_again() override { reoffer_refused(); }
    void reset(std::vector<Item>&) override { build(); }

    bool holds_input_for_good() {
        std::lock_guard lock(mutex_);
        return passed_ >= threshold_ && !was_fed_ && freed_ == 0 && has_refused() &&
               decrementer_.edge_count() == 0;
    }

  private:
    // Takes no lock, because its messages come from downstream. The next offer applies them.
    struct Decrementer final : Input {
        explicit Decrementer(Limiter& limiter)
            : Input(static_cast<Node&>(limiter)), limiter(limiter) {}
        bool offer(const Message&) override {
            ++limiter.freed_;
            limiter.reoffer_refused();
            return true;
        }
        Limiter& limiter;
    };

    void build() {
        native_.emplace(graph.native, threshold_);
        tbb::flow::make_edge(*native_, successor_);
        freed_ = 0;
        passed_ = 0;
        was_fed_ = false;
    }

    const std::size_t threshold_;
    Decrementer decrementer_{*this};
    Output output_{*this, Output::Delivery::to_any};
    tbb_private::Successor<Message, SendTo> successor_{graph.native, {&output_}};
    std::optional<tbb::flow::limiter_node<Message, long long>> native_;
    std::atomic<long long> freed_{0};
    tbb::spin_mutex mutex_; // guards native_ and the next two
    std::size_t passed_ = 0;
    bool was_fed_ = false;
};

class Overwrite final : public Node, Input {
  public:
    Overwrite(Graph& graph, bool write_once)
        : Node(graph), Input(static_cast<Node&>(*this)), write_once_(write_once) {
        build();
    }

    bool offer(const Message& message) override {
        std::lock_guard lock(mutex_);
        if (!native_->try_put(message))
            return false;
        counters.calls.add_locked(1);
        counters.queued.set(1);
        counters.max_queued.set(1);
        return true;
    }
    void offer_again() override {
        std::lock_guard lock(mutex_);
        if (Message message; native_->try_get(message))
            output_.send_undelivered(message);
    }
    bool try_get(Message& message) override {
        std::lock_guard lock(mutex_);
        return native_->try_get(message);
    }
    bool try_reserve(Message& message) override { return try_get(message); }
    void reset(std::vector<Item>&) override { build(); }

    // oneTBB's clear() would keep the old message alive.
    Message take() {
        Message message;
        {
            std::lock_guard lock(mutex_);
            native_->try_get(message);
            build();
            counters.queued.set(0);
        }
        reoffer_refused();
        return message;
    }

  private:
    void build() {
        using namespace tbb::flow;
        output_.forget_value();
        native_ = write_once_ ? std::make_unique<write_once_node<Message>>(graph.native)
                              : std::make_unique<overwrite_node<Message>>(graph.native);
        tbb::flow::make_edge(*native_, successor_);
    }

    const bool write_once_;
    Output output_{*this, Output::Delivery::until_taken};
    tbb_private::Successor<Message, SendTo> successor_{graph.native, {&output_}};
    std::unique_ptr<tbb::flow::overwrite_node<Message>> native_;
    tbb::spin_mutex mutex_; // guards native_
};

struct ExtraOutput final : Node {
    ExtraOutput(Graph& graph, Node& owner)
        : Node(graph), output(owner, Output::Delivery::to_each) {}
    Output output;
};

} // namespace

Node& add_broadcast(Graph& graph) { return graph.add<Broadcast>(); }
Node& add_indexer(Graph& graph, std::size_t ports) { return graph.add<Indexer>(ports); }
Node& add_limiter(Graph& graph, std::size_t threshold) { return graph.add<Limiter>(threshold); }
Node& add_overwrite(Graph& graph, bool write_once) { return graph.add<Overwrite>(write_once); }

Message take_value(Node& overwrite) { return dynamic_cast<Overwrite&>(overwrite).take(); }

bool holds_input_for_good(Node& limiter) {
    return dynamic_cast<Limiter&>(limiter).holds_input_for_good();
}

Output& add_output(Node& node) { return node.graph.add<ExtraOutput>(node).output; }

} // namespace pytbbobs
