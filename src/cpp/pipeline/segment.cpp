#include "flow/segment.hpp"

namespace pytbbobs {
namespace {

Ref unpack(Item item) {
    if (!item.materialize())
        throw PythonError{take_exception()};
    bool failed = item.kind() == Item::Kind::failure;
    Ref object = Ref::steal(item.object());
    item.leak();
    if (failed)
        throw PythonError{std::move(object)};
    return object;
}

[[gnu::noinline]] void await_ring(Doorbell& bell, std::uint64_t rings_before) {
    await_condition(bell.waiters, std::nullopt, [&] { return bell.rings != rings_before; });
}

} // namespace

Feeder::Feeder(Graph& graph, const BodySettings& settings, std::int64_t credits, Ref starved)
    : SourceNode(graph, settings), starved_(graph.keep(std::move(starved))), credits_(credits) {
    graph.ring_on_cancel(credit_);
}

BodyNode::Outcome Feeder::run(Item& item, Runner& runner) {
    Outcome outcome = read(item, runner);
    if (!item.holds_object() || item.object() != starved_)
        return outcome;
    item.clear();
    return Outcome::pause;
}

void Feeder::finish(Outcome outcome, Item& output, QueueLock& lock) {
    SourceNode::finish(outcome, output, lock);
    if (output) {
        output.position = sent_++;
        --credits_;
    } else if (is_spent()) {
        end_->changed(lock);
    }
}

void Feeder::refund(QueueLock& lock) {
    ++credits_;
    lock.update(*this);
    lock.ring(credit_);
}

void Feeder::stop() {
    if (stopped())
        return;
    QueueLock lock(graph);
    state_ = State::ended;
    lock.ring(credit_);
    end_->changed(lock);
}

void Feeder::wake() {
    if (graph.cancelled())
        return;
    QueueLock lock(graph);
    resume(lock);
}

bool Feeder::await_credit() {
    for (;;) {
        require_running();
        std::uint64_t rings = credit_.rings;
        {
            QueueLock lock(graph);
            if (state_ == State::ended || graph.cancelled())
                return false;
            if (credits_ > 0)
                return ++running, reading_ = true;
            credit_.armed = true;
        }
        await_ring(credit_, rings);
    }
}

void Feeder::pump(Ref iterator) {
    Outcome outcome = Outcome::done;
    while (outcome == Outcome::done && await_credit()) {
        run_deferred_frees();
        Ticks start = ticks();
        Item item;
        if (Ref value = next_of(iterator.get()))
            item = Item(std::move(value));
        else
            outcome = Outcome::end;
        reading_ = false;
        if (PyErr_Occurred())
            fail(item);
        require_running();
        Ticks end = ticks();
        if (item && trace::active())
            trace::record({start, end, trace::Kind::call, id});
        if (end - start < microsecond)
            expect_gil_handover(end);
        Direct* successor = outcome == Outcome::done ? output.direct() : outlet;
        if (graph.cancelled() || !successor)
            item.clear();
        QueueLock lock(graph);
        counters.calls.add_locked(static_cast<bool>(item));
        counters.busy_ticks.add_locked(end - start);
        --running;
        finish(outcome, item, lock);
        if (item)
            successor->push(std::move(item), lock);
    }
}

void Feeder::complete(BodyNode& stage, Item item) {
    Graph::Call call(stage.graph);
    Direct* successor = item.kind() == Item::Kind::object ? stage.output.direct() : stage.outlet;
    if (stage.graph.cancelled() || !successor)
        return;
    QueueLock lock(stage.graph);
    successor->push(std::move(item), lock);
}

Outlet::Outlet(Graph& graph, Feeder& feeder, bool ordered)
    : Node(graph), Input(static_cast<Node&>(*this)), feeder_(feeder), ordered_(ordered) {
    feeder.end_ = this;
    feeder.outlet = this;
    graph.ring_on_cancel(ready_);
}

void Outlet::push(Item&& item, QueueLock& lock) {
    std::size_t place = ordered_ ? item.position - taken_ : items_.size();
    items_.put(place, std::move(item));
    counters.queued.add_locked(1);
    counters.max_queued.raise_to(counters.queued.get());
    if (place == 0)
        changed(lock);
}

void Outlet::discard() {
    std::vector<Item> trash;
    {
        QueueLock lock(graph);
        items_.move_into(trash);
        counters.queued.set(0);
    }
    std::erase_if(trash, [](const Item& item) { return item.kind() != Item::Kind::shared; });
    if (!trash.empty()) {
        Graph::Call sweeps_boxes(graph);
        trash.clear();
    }
}

Item Outlet::pop(QueueLock& lock) {
    ++taken_;
    counters.queued.add_locked(-1);
    feeder_.refund(lock);
    return items_.pop();
}

void Outlet::changed(QueueLock& lock) {
    while (has_next() && items_[0].kind() == Item::Kind::hole)
        pop(lock);
    if (!has_next() && !is_finished())
        return;
    lock.ring(ready_);
    if (next_)
        next_->resume(lock);
}

Outlet::Found Outlet::take(Item& item) {
    require_running();
    QueueLock lock(graph);
    if (graph.cancelled() || is_finished())
        return Found::end;
    if (!has_next()) {
        ready_.armed = true;
        return Found::nothing_yet;
    }
    item = pop(lock);
    counters.calls.add_locked(1);
    changed(lock);
    return Found::item;
}

namespace {

// A native stage's buffer is still in its box, and opening it leaves the box to be swept.
Ref unpack_from(Graph& graph, Item item) {
    if (item.kind() != Item::Kind::shared)
        return unpack(std::move(item));
    Graph::Call call(graph);
    return unpack(std::move(item));
}

} // namespace

[[gnu::flatten]] Ref Outlet::next() {
    for (;;) {
        Item item;
        std::uint64_t rings = ready_.rings;
        Found found = take(item);
        if (found == Found::end)
            return {};
        if (found == Found::item) {
            // Reading the clock for every item would cost more than the rest of this function.
            if (counters.calls.get() % 16 == 1)
                expect_gil_handover(ticks());
            return unpack_from(graph, std::move(item));
        }
        await_ring(ready_, rings);
    }
}

Ref Outlet::poll(Ref starved, PyObject* callback) {
    ready_.callback = callback;
    Item item;
    Found found = take(item);
    if (found == Found::item)
        return unpack_from(graph, std::move(item));
    return found == Found::end ? Ref() : starved;
}

int Outlet::traverse(visitproc visit, void* arg) const {
    for (std::size_t index = 0; index < items_.size(); ++index)
        if (items_[index].holds_object())
            Py_VISIT(items_[index].object());
    return 0;
}

} // namespace pytbbobs
