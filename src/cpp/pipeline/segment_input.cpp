// SegmentInput: numbers the items, and reads no further ahead than the window.
#include "pipeline/segment.hpp"

namespace pytbbobs {

SegmentInput::SegmentInput(Graph& graph, const BodySettings& settings, Ref not_ready)
    : SourceNode(graph, settings), not_ready_(graph.keep(std::move(not_ready))) {
    graph.notify_on_cancel(room_made_);
}

BodyNode::Outcome SegmentInput::run(Item& item, BodyRunner& runner) {
    Outcome outcome = read(item, runner);
    if (!is_not_ready(item))
        return outcome;
    item.clear();
    return Outcome::pause;
}

bool SegmentInput::finish(Outcome outcome, Item& output) {
    if (output)
        output.position = sent_++;
    return SourceNode::finish(outcome, output);
}

void SegmentInput::on_exhausted(BodyRunner* runner) { end_->end_at(sent_, runner); }

// Setting the flag before the second look means that the output sees it, or its room is seen.
bool SegmentInput::has_room() {
    auto look = [this] { return sent_ < (known_room_ = end_->window_end_.load()); };
    if (sent_ < known_room_ || look())
        return true;
    end_->input_is_blocked_ = true;
    return look();
}

void SegmentInput::on_room(BodyRunner* runner) {
    {
        NodeLock lock(*this, runner);
        set_state(state());
    }
    room_made_.notify_if_armed();
}

bool SegmentInput::take_for_consumer(std::uint64_t position) {
    if (has_reader())
        return false;
    std::lock_guard lock(mutex);
    bool open = state() == State::open || state() == State::paused;
    if (!open || running > 0 || sent_ != position)
        return false;
    if (state() == State::paused)
        set_state(State::open);
    take();
    ++running;
    return true;
}

void SegmentInput::stop() {
    if (stopped())
        return;
    bool exhausted;
    {
        std::lock_guard lock(mutex);
        set_state(State::ended);
        exhausted = running == 0;
    }
    ReadyQueue::end_claim(component.root());
    room_made_.notify_if_armed();
    if (exhausted)
        on_exhausted(nullptr);
}

void SegmentInput::wake() {
    if (!graph.cancelled())
        resume(nullptr);
}

inline bool SegmentInput::try_start_reading() {
    if (state() == State::ended || graph.cancelled() || !has_room())
        return false;
    ++running;
    reading_.store(true, std::memory_order_relaxed);
    return true;
}

SegmentInput::Room SegmentInput::await_room(PyObject* on_room) {
    for (bool leaves = false;;) {
        require_running();
        std::uint64_t notifications = room_made_.notifications;
        {
            std::lock_guard lock(mutex);
            if (state() == State::ended || graph.cancelled())
                return Room::ended;
            if (try_start_reading())
                return Room::found;
            room_made_.armed = true;
        }
        if (leaves)
            return Room::none_yet;
        if ((leaves = !room_made_.wait(notifications, 0.05)))
            room_made_.callback = on_room;
    }
}

[[gnu::flatten]] bool SegmentInput::read_on_this_thread(Ref iterator, Ref on_room) {
    has_reader_ = true;
    for (;;) {
        if (Room room = await_room(on_room.get()); room != Room::found)
            return room == Room::ended;
        Ticks start = ticks();
        for (bool reads_on = true; reads_on;) {
            if (sent_ % 8 == 0)
                run_deferred_frees();
            Item item;
            if (Ref value = next_of(iterator.get()))
                item = Item(std::move(value));
            Outcome outcome = item ? Outcome::done : Outcome::end;
            reading_.store(false, std::memory_order_relaxed);
            if (!item && PyErr_Occurred())
                fail(item);
            require_running();
            reads_on = send(item, outcome, start);
        }
    }
}

// What a BodyRunner does after a body, for an item that was read outside any task. True if the
// next read has been counted as started.
bool SegmentInput::send(Item& item, Outcome outcome, Ticks& start) {
    Ticks end = ticks(), spent = end - start;
    if (item && trace::active())
        trace::record(
            {.start = start, .end = end, .node = id, .slot = ThreadContext::here().slot_index()});
    start = end;
    if (spent < microsecond)
        expect_gil_handover(end);
    ItemReceiver* successor = outcome == Outcome::done ? output.item_receiver() : segment_output;
    if (graph.cancelled() || !successor)
        item.clear();
    bool exhausted, reads_on;
    {
        std::lock_guard lock(mutex);
        counters.calls.add_locked(static_cast<bool>(item));
        counters.busy_ticks.add_locked(spent);
        --running;
        exhausted = finish(outcome, item);
        reads_on = try_start_reading();
    }
    if (item)
        successor->push(std::move(item), nullptr);
    if (exhausted)
        on_exhausted(nullptr);
    if (Notifier* consumer = item_read.load())
        consumer->notify_if_armed();
    return reads_on;
}

std::optional<bool> SegmentInput::try_put(Ref value, Ref on_room) {
    Graph::Call call(graph);
    Item item(std::move(value));
    {
        std::lock_guard lock(mutex);
        if (state() == State::ended || graph.cancelled())
            return false;
        if (!has_room()) {
            room_made_.callback = on_room.get();
            room_made_.armed = true;
            return std::nullopt;
        }
        item.position = sent_++;
        counters.calls.add_locked(1);
    }
    output.item_receiver()->push(std::move(item), nullptr);
    return true;
}

void SegmentInput::complete(BodyNode& stage, Item item) {
    Graph::Call call(stage.graph);
    ItemReceiver* successor =
        item.kind() == Item::Kind::object ? stage.output.item_receiver() : stage.segment_output;
    if (!stage.graph.cancelled() && successor)
        successor->push(std::move(item), nullptr);
}

int SegmentInput::traverse(visitproc visit, void* arg) const {
    Py_VISIT(failure_.get());
    return SourceNode::traverse(visit, arg);
}

} // namespace pytbbobs
