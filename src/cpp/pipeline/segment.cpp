#include "pipeline/segment.hpp"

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

} // namespace

SegmentInput::SegmentInput(Graph& graph, const BodySettings& settings, std::int64_t tokens,
                           Ref not_ready)
    : SourceNode(graph, settings), not_ready_(graph.keep(std::move(not_ready))), tokens_(tokens) {
    graph.notify_on_cancel(token_returned_);
}

BodyNode::Outcome SegmentInput::run(Item& item, BodyRunner& runner) {
    Outcome outcome = read(item, runner);
    if (!item.holds_object() || item.object() != not_ready_)
        return outcome;
    item.clear();
    return Outcome::pause;
}

void SegmentInput::finish(Outcome outcome, Item& output, QueueLock& lock) {
    SourceNode::finish(outcome, output, lock);
    if (output) {
        output.position = sent_++;
        --tokens_;
    } else if (is_exhausted()) {
        end_->changed(lock);
    }
}

void SegmentInput::return_token(QueueLock& lock) {
    ++tokens_;
    lock.update(*this);
    lock.notify(token_returned_);
}

void SegmentInput::stop() {
    if (stopped())
        return;
    QueueLock lock(graph);
    state_ = State::ended;
    lock.notify(token_returned_);
    end_->changed(lock);
}

void SegmentInput::wake() {
    if (graph.cancelled())
        return;
    QueueLock lock(graph);
    resume(lock);
}

bool SegmentInput::await_token() {
    for (;;) {
        require_running();
        std::uint64_t notifications = token_returned_.notifications;
        {
            QueueLock lock(graph);
            if (state_ == State::ended || graph.cancelled())
                return false;
            if (tokens_ > 0)
                return ++running, reading_ = true;
            token_returned_.armed = true;
        }
        token_returned_.wait(notifications);
    }
}

void SegmentInput::read_on_this_thread(Ref iterator) {
    for (bool more = true; more && await_token();) {
        run_deferred_frees();
        Ticks start = ticks();
        Item item;
        if (Ref value = next_of(iterator.get()))
            item = Item(std::move(value));
        more = static_cast<bool>(item);
        reading_ = false;
        if (PyErr_Occurred())
            fail(item);
        require_running();
        send(item, more ? Outcome::done : Outcome::end, start);
    }
}

// What a BodyRunner does after a body, for an item that was read outside any task.
void SegmentInput::send(Item& item, Outcome outcome, Ticks start) {
    Ticks end = ticks();
    if (item && trace::active())
        trace::record(
            {.start = start, .end = end, .node = id, .slot = ThreadContext::here().slot_index()});
    if (end - start < microsecond)
        expect_gil_handover(end);
    ItemReceiver* successor = outcome == Outcome::done ? output.item_receiver() : segment_output;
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

void SegmentInput::complete(BodyNode& stage, Item item) {
    Graph::Call call(stage.graph);
    ItemReceiver* successor =
        item.kind() == Item::Kind::object ? stage.output.item_receiver() : stage.segment_output;
    if (stage.graph.cancelled() || !successor)
        return;
    QueueLock lock(stage.graph);
    successor->push(std::move(item), lock);
}

SegmentOutput::SegmentOutput(Graph& graph, SegmentInput& input, bool ordered)
    : Node(graph), Input(static_cast<Node&>(*this)), input_(input), ordered_(ordered) {
    input.end_ = this;
    input.segment_output = this;
    graph.notify_on_cancel(ready_);
}

void SegmentOutput::push(Item&& item, QueueLock& lock) {
    std::size_t place = ordered_ ? item.position - taken_ : items_.size();
    items_.put(place, std::move(item));
    counters.queued.add_locked(1);
    counters.max_queued.raise_to(counters.queued.get());
    if (place == 0)
        changed(lock);
}

void SegmentOutput::discard() {
    std::vector<Item> discarded;
    {
        QueueLock lock(graph);
        items_.move_into(discarded);
        counters.queued.set(0);
    }
    std::erase_if(discarded, [](const Item& item) { return item.kind() != Item::Kind::shared; });
    if (!discarded.empty()) {
        Graph::Call frees_messages(graph);
        discarded.clear();
    }
}

Item SegmentOutput::pop(QueueLock& lock) {
    ++taken_;
    counters.queued.add_locked(-1);
    input_.return_token(lock);
    return items_.pop();
}

void SegmentOutput::changed(QueueLock& lock) {
    while (has_next() && items_[0].kind() == Item::Kind::skipped)
        pop(lock);
    if (!has_next() && !is_finished())
        return;
    lock.notify(ready_);
    if (next_)
        next_->resume(lock);
}

SegmentOutput::Found SegmentOutput::take(Item& item) {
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

// A native stage's buffer is still in a shared message, which has to be freed afterwards.
Ref unpack_from(Graph& graph, Item item) {
    if (item.kind() != Item::Kind::shared)
        return unpack(std::move(item));
    Graph::Call call(graph);
    return unpack(std::move(item));
}

} // namespace

[[gnu::flatten]] Ref SegmentOutput::next() {
    for (;;) {
        Item item;
        std::uint64_t notifications = ready_.notifications;
        Found found = take(item);
        if (found == Found::end)
            return {};
        if (found == Found::item) {
            // Reading the clock for every item would cost more than the rest of this function.
            if (counters.calls.get() % 16 == 1)
                expect_gil_handover(ticks());
            return unpack_from(graph, std::move(item));
        }
        ready_.wait(notifications);
    }
}

Ref SegmentOutput::poll(Ref not_ready, PyObject* callback) {
    ready_.callback = callback;
    Item item;
    Found found = take(item);
    if (found == Found::item)
        return unpack_from(graph, std::move(item));
    return found == Found::end ? Ref() : not_ready;
}

int SegmentOutput::traverse(visitproc visit, void* arg) const {
    for (std::size_t index = 0; index < items_.size(); ++index)
        if (items_[index].holds_object())
            Py_VISIT(items_[index].object());
    return 0;
}

} // namespace pytbbobs
