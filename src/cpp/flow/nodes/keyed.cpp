#include "flow/nodes/keyed.hpp"

#include "flow/dispatch/body_runner.hpp"

namespace pytbbobs {
namespace {

Ref set_default(PyObject* dict, PyObject* key, PyObject* value) {
    return stop_unwinding([&] {
#if PY_VERSION_HEX >= 0x030D0000
        PyObject* found = nullptr;
        PyDict_SetDefaultRef(dict, key, value, &found);
        return Ref::steal(found);
#else
        return Ref::borrow(PyDict_SetDefault(dict, key, value));
#endif
    });
}

// Before 3.12 any allocation may start a collection, which runs Python, and a reset may not.
Ref new_dict() {
    bool collecting = PY_VERSION_HEX < 0x030C0000 && PyGC_Disable();
    Ref dict = Ref::steal(PyDict_New());
    if (collecting)
        PyGC_Enable();
    if (!dict)
        throw std::bad_alloc();
    return dict;
}

class KeyedJoin final : public Node, public KeyedNode {
  public:
    KeyedJoin(Graph& graph, std::size_t ports)
        : Node(graph), ports_(static_cast<Py_ssize_t>(ports)),
          missing_(graph.keep(checked(PyList_New(0)))), unmatched_(new_dict()) {}

    bool put(std::size_t port, Ref message, Ref key, BodyRunner* runner) override {
        Ref parts = parts_for(key);
        std::optional<bool> complete = parts ? fill(parts, port, message) : std::nullopt;
        if (!complete.value_or(false))
            return complete.has_value();
        // Until the key is gone, a second message for any port finds that port taken.
        Ref tuple = Ref::steal(stop_unwinding([&] {
            return PyDict_DelItem(unmatched_.get(), key.get()) < 0 ? nullptr
                                                                   : PyList_AsTuple(parts.get());
        }));
        if (!tuple)
            return false;
        send(Item(std::move(tuple)), runner);
        return true;
    }

    void offer_again() override {
        std::lock_guard lock(sending_);
        send_held();
    }
    bool try_get(Message& message) override {
        std::lock_guard lock(sending_);
        if (held_.empty())
            return false;
        message = held_.front();
        held_.pop_front();
        count_sent();
        return true;
    }

    void reset(std::vector<Item>& discarded) override {
        held_.clear();
        discarded.emplace_back(std::exchange(unmatched_, new_dict()));
    }
    int traverse(visitproc visit, void* arg) const override {
        Py_VISIT(unmatched_.get());
        return 0;
    }

  private:
    // The list that gathers a key's messages.
    Ref parts_for(const Ref& key) {
        Ref fresh = Ref::steal(stop_unwinding([&] { return PyList_New(ports_); }));
        for (Py_ssize_t index = 0; fresh && index < ports_; ++index)
            PyList_SET_ITEM(fresh.get(), index, Py_NewRef(missing_));
        return fresh ? set_default(unmatched_.get(), key.get(), fresh.get()) : Ref();
    }

    // Whether all ports now have the key. Empty if this one had it already.
    std::optional<bool> fill(const Ref& parts, std::size_t port, Ref& message) {
        PyObject** first = reinterpret_cast<PyListObject*>(parts.get())->ob_item;
        std::lock_guard lock(filling_);
        if (first[port] != missing_)
            return std::nullopt;
        message = Ref::steal(std::exchange(first[port], message.release()));
        count_queued(+1);
        counters.max_queued.raise_to(counters.queued.get());
        return std::find(first, first + ports_, missing_) == first + ports_;
    }

    void send(Item tuple, BodyRunner* runner) {
        Graph::Deferral deferral(graph, runner);
        std::lock_guard lock(sending_);
        ItemReceiver* successor = output_.item_receiver();
        if (successor && held_.empty()) {
            count_sent();
            return successor->push(std::move(tuple), runner);
        }
        held_.push_back(graph.store.share(std::move(tuple)));
        if (held_.size() == 1)
            send_held();
    }
    void send_held() {
        for (; !held_.empty() && output_.send(held_.front()); held_.pop_front())
            count_sent();
    }
    void count_sent() {
        counters.calls.add_locked(1);
        count_queued(-ports_);
    }

    const Py_ssize_t ports_;
    PyObject* const missing_;
    Ref unmatched_;
    Output output_{*this, Output::Delivery::to_any};
    tbb::spin_mutex filling_;  // guards the lists in unmatched_
    tbb::spin_mutex sending_;  // guards held_
    std::deque<Message> held_; // tuples that no successor has taken
};

} // namespace

KeyedPort::KeyedPort(Graph& graph, const BodySettings& settings, Node& node, std::size_t port,
                     Ref key_of)
    : QueueingNode(graph, settings, true), node_(node), keyed_(dynamic_cast<KeyedNode&>(node)),
      port_(port), key_of_(graph.keep(std::move(key_of))) {
    component.unite(node.component);
}

BodyNode::Outcome KeyedPort::run(Item& item, BodyRunner& runner) {
    Ref message = make_object(item) && runner.enter(variables) ? Ref::borrow(item.object()) : Ref();
    Ref key = message ? key_of(message) : Ref();
    bool accepted = key && put(message, key, &runner);
    runner.queue.request_task(); // for a successor, since letting go of the key may block
    if (!accepted && PyErr_Occurred())
        fail(item);
    else if (!accepted)
        node_.count_drop();
    item.clear();
    return Outcome::done;
}

Node& add_keyed_join(Graph& graph, std::size_t ports) { return graph.add<KeyedJoin>(ports); }

} // namespace pytbbobs
