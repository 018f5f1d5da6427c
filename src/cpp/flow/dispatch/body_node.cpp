#include "flow/dispatch/body_node.hpp"

#include "flow/dispatch/body_runner.hpp"

namespace pytbbobs {

BodyNode::BodyNode(Graph& graph, const BodySettings& settings, bool needs_python,
                   Output::Delivery delivery)
    : Node(graph), ready_queue(graph.ready_queue(settings.arena)),
      limit(settings.concurrency ? settings.concurrency : SIZE_MAX), priority(settings.priority),
      rejects(settings.rejecting), needs_python(needs_python),
      variables(graph.keep(settings.variables)), output(*this, delivery),
      on_failure_(graph.keep(settings.on_failure)) {}

BodyNode::Outcome BodyNode::deliver(Item& item) {
    output.send(graph.store.share(std::move(item)));
    return Outcome::done;
}

[[gnu::noinline]] void BodyNode::fail(Item& item) {
    Ref exception = take_exception();
    keep_if_interrupt(exception);
    Ref message = item.to_python();
    if (!message) {
        PyErr_Clear();
        message = Ref::borrow(Py_None);
    }
    std::uint64_t position = item.position;
    item.clear();
    if (stopped())
        return;
    counters.failures.add(1);
    Ref passed_on = call(on_failure_, message.get(), exception.get());
    if (!passed_on) {
        Ref second = take_exception();
        graph.cancel();
        report(std::move(second), on_failure_);
    } else if (segment_output) {
        item = passed_on.get() == Py_None ? Item::skipped()
                                          : Item(std::move(passed_on), Item::Kind::failure);
        item.position = position;
    }
}

ReadyQueue* QueueingNode::own_queue() const {
    Graph::Deferral* deferral = Graph::Deferral::of(graph);
    return deferral ? deferral->own_queue : nullptr;
}

bool QueueingNode::offer(const Message& message) {
    QueueLock lock(graph, own_queue());
    if (rejects && running + queue_.size() >= limit)
        return false;
    push(Item(message), lock);
    return true;
}

void QueueingNode::push(Item&& item, QueueLock& lock) {
    queue_.push(std::move(item));
    counters.queued.add_locked(1);
    counters.max_queued.raise_to(counters.queued.get());
    lock.update(*this);
}

void BodyNode::reoffer_refused() {
    Graph::Deferral deferral(graph);
    inputs[0]->reoffer_refused();
}

void QueueingNode::discard(std::vector<Item>& discarded) {
    queue_.move_into(discarded);
    counters.queued.set(0);
}

void SourceNode::start(Ref iterator, std::optional<Counting> counting) {
    Graph::Call call(graph);
    QueueLock lock(graph);
    if (state_ != State::unstarted)
        return;
    iterator_ = std::move(iterator);
    counting_ = counting;
    state_ = State::open;
    lock.update(*this);
}

BodyNode::Outcome SourceNode::read(Item& item, BodyRunner& runner) {
    if (counting_) {
        if (counting_->left == 0)
            return Outcome::end;
        item = Item(counting_->next);
        if (--counting_->left > 0)
            counting_->next += counting_->step;
        return Outcome::done;
    }
    if (!runner.attach())
        return Outcome::end;
    if (Ref value = runner.enter(variables) ? next_of(iterator_.get()) : Ref()) {
        item = Item(std::move(value));
        return Outcome::done;
    }
    if (PyErr_Occurred())
        fail(item);
    iterator_ = {};
    return Outcome::end;
}

void SourceNode::finish(Outcome outcome, Item&, QueueLock&) {
    if (outcome == Outcome::end)
        state_ = State::ended;
    else if (outcome == Outcome::pause && !resumed_ && state_ == State::open)
        state_ = State::paused;
}

void SourceNode::resume(QueueLock& lock) {
    resumed_ = true;
    if (state_ == State::paused)
        state_ = State::open;
    lock.update(*this);
}

void SourceNode::reset(std::vector<Item>& discarded) {
    if (iterator_)
        discarded.emplace_back(std::move(iterator_));
    state_ = State::unstarted;
}

int SourceNode::traverse(visitproc visit, void* arg) const {
    Py_VISIT(iterator_.get());
    return 0;
}

} // namespace pytbbobs
