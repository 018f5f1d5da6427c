#include "flow/runner.hpp"

#include <thread>

namespace pytbbobs {
namespace {

// Below this, handing a body to another thread costs more than running it.
Ticks brief() { return microsecond; }
// How much recent history decides whether a lane is brisk.
Ticks memory() { return 100 * microsecond; }
// After this long a runner lets the arena's other tasks, and other arenas, have its thread.
Ticks turn() { return 10'000 * microsecond; }
// The longest that a body which blocks in a brisk lane holds up the others.
constexpr double doze_seconds = 0.001;
// A body that waits may pick up its graph's next runner, whose body waits too, and so on.
constexpr int deepest_nesting = 8;

} // namespace

void Doorbell::ring() noexcept {
    ++rings;
    waiters.wake();
    if (PyObject* function = callback.exchange(nullptr))
        if (Attached python; python && !call(function))
            report(take_exception(), function);
}

[[gnu::noinline]] void QueueLock::act() {
    for (unsigned index = 0; index < spare_count_; ++index)
        Runner::offer(graph_, *spares_[index]);
    for (unsigned index = 0; index < bell_count_; ++index)
        bells_[index]->ring();
}

auto Runner::task(Graph& graph, Lane& lane) {
    return [&graph, &lane](LazyAttach& python) { Runner(graph, lane, python).start(); };
}

void Runner::offer(Graph& graph, Lane& lane) { spawn(graph, *lane.arena, task(graph, lane)); }

[[gnu::noinline]] bool Runner::attach_now() {
    bool attached = pytbbobs::attach(python_);
    body_start_ = ticks(); // waiting for the GIL is not the body's time
    return attached;
}

void Runner::start() {
    bool declining = must_decline();
    Region region = graph_.origin();
    // The task's own isolation is that of whichever of oneTBB's tasks spawned it.
    lane_.arena->sit(region, [&] {
        Frame frame(Frame::Kind::isolate, region);
        if (declining)
            requeue(graph_, *lane_.arena, task(graph_, lane_));
        else if (is_wanted())
            run_in(graph_.isolates_bodies ? new_region() : region);
    });
}

void Runner::run_in(Region region) {
    Frame frame(Frame::Kind::isolate, region);
    isolated(region, [this] { run_bodies(); });
}

bool Runner::must_decline() {
    const Frame* below = seat_.frame->outer;
    if (!below || graph_.cancelled())
        return false;
    bool foreign = below->kind == Frame::Kind::wait && below->region != no_region &&
                   below->region != graph_.origin();
    if (!foreign && seat_.tasks_open(graph_) <= deepest_nesting)
        return false;
    --seat_.tasks_run;
    if (!foreign)
        std::this_thread::sleep_for(std::chrono::microseconds(200)); // it may come straight back
    return true;
}

// Whether this spare is to become a runner now.
bool Runner::is_wanted() {
    bool step_back, brisk, needs_python;
    {
        QueueLock lock(graph_);
        step_back = std::exchange(lane_.turn_is_over, false);
        if (lane_.ready.empty())
            return lane_.has_spare = false;
        brisk = lane_.runners > 0 && lane_.briskness > 0 && ticks() - lane_.last_finish < memory();
        needs_python = lane_.ready.back()->will_attach();
    }
    if (step_back || (brisk && doze())) {
        requeue(graph_, *lane_.arena, task(graph_, lane_));
        return false;
    }
    if (brisk) {
        QueueLock lock(graph_);
        if (lane_.ready.empty())
            return lane_.has_spare = false;
    }
    // Still the spare while it waits for the GIL, so that one thread queues for it, not all.
    return !needs_python || attach();
}

// Watches the runners for a moment. True if they are still getting through brief bodies.
bool Runner::doze() {
    Waiter waiter;
    WaitList::Entry entry(lane_.runners_gone.waiters, waiter);
    Ticks start = ticks(), brief_before;
    {
        QueueLock lock(graph_);
        if (lane_.runners == 0)
            return false;
        lane_.runners_gone.armed = true;
        brief_before = lane_.brief_total;
    }
    waiter.spin(20 * microsecond);
    waiter.sleep(after(doze_seconds));
    QueueLock lock(graph_);
    lane_.runners_gone.armed = false;
    return lane_.runners > 0 && 2 * (lane_.brief_total - brief_before) > ticks() - start;
}

inline BodyNode* Runner::take(Item& item, QueueLock& lock) {
    auto& ready = lane_.ready;
    bool cancelled = graph_.cancelled();
    BodyNode* taken = nullptr;
    while (!taken && !ready.empty()) {
        BodyNode& node = *ready.back();
        if (cancelled) {
            node.discard(trash_);
        } else if (node.can_run()) {
            item = node.take();
            ++node.running;
            taken = &node;
        }
        if (!node.can_run()) {
            node.listed = false;
            ready.pop_back();
        }
    }
    if (!taken)
        leave(lock);
    else if (!ready.empty())
        lock.offer_spare(lane_);
    return taken;
}

void Runner::leave(QueueLock& lock) {
    lane_.last_finish = 0;
    if (--lane_.runners == 0)
        lock.ring(lane_.runners_gone);
    if (!lane_.ready.empty())
        lock.offer_spare(lane_);
}

inline void Runner::account(BodyNode& node, Ticks end, bool counted) {
    Ticks spent = end - body_start_;
    node.counters.calls.add_locked(counted);
    node.counters.busy_ticks.add_locked(spent);
    if (spent < brief()) {
        lane_.brief_total += spent;
        lane_.briskness = std::min(lane_.briskness + spent, memory());
    } else {
        lane_.briskness = std::max(lane_.briskness - spent, -memory());
        interleavings_ = 0;
    }
    interleavings_ += std::exchange(lane_.last_finisher, this) != this;
    lane_.last_finish = body_start_ = end;
    brisk_ = lane_.briskness > 0;
}

inline bool Runner::should_yield(Ticks now) {
    if (now > turn_ends_)
        return lane_.turn_is_over = true;
    // Threads that take turns at brief bodies only fight over the queues.
    bool crowded = interleavings_ > 32 && lane_.runners > 1 && lane_.briskness == memory();
    return crowded || (waiter_ && waiter_->woken());
}

[[gnu::noinline]] void Runner::tidy() {
    if (!attach()) {
        for (Item& item : trash_)
            item.leak();
        return;
    }
    trash_.clear();
    graph_.store.sweep();
    body_start_ = ticks();
}

// Whether the node would be the next one taken anyway, if the item were queued for it.
inline bool Runner::can_go_straight_to(const QueueingNode* next) const {
    return next && &next->lane == &lane_ && !next->has_work() && next->running < next->limit &&
           (lane_.ready.empty() || lane_.ready.back()->priority <= next->priority) &&
           !graph_.cancelled();
}

// Runs the body and passes its output on. Returns the next node to run, with its input in `item`.
inline BodyNode* Runner::run_one(BodyNode& node, Item& item) {
    std::int64_t waiting = node.counters.queued.get();
    bool had_input = static_cast<bool>(item);
    auto outcome = !node.needs_python || attach() ? node.run(item, *this) : BodyNode::Outcome::end;
    if (stopped()) {
        item.leak();
        return nullptr;
    }
    Ticks end = ticks();
    bool counted = had_input || item;
    if (trace::active() && counted)
        trace::record({body_start_, end, trace::Kind::call, node.id, lane_.arena->watch().id,
                       static_cast<std::int32_t>(waiting)});

    bool skips_stages = item.kind() == Item::Kind::hole || item.kind() == Item::Kind::failure;
    Direct* successor = skips_stages ? node.outlet : node.output.direct();
    if (item && !successor) {
        if (item.kind() == Item::Kind::shared || !node.is_sink()) {
            Graph::Driver driver(graph_, &lane_);
            outcome = node.deliver(item);
        }
        item.clear();
    }

    QueueLock lock(graph_, &lane_);
    account(node, end, counted);
    --node.running;
    if (!had_input)
        node.finish(outcome, item, lock);
    lock.update(node);
    bool yielding = should_yield(end);
    if (item && !yielding && can_go_straight_to(successor->queueing_node)) {
        ++successor->queueing_node->running;
        if (!lane_.ready.empty())
            lock.offer_spare(lane_);
        return successor->queueing_node;
    }
    if (item)
        successor->push(std::move(item), lock);
    if (!yielding)
        return take(item, lock);
    leave(lock);
    return nullptr;
}

// Left to itself the compiler calls the small helpers on this path, which costs a trivial body a
// fifth of its time. The rare branches are marked noinline.
[[gnu::flatten]] void Runner::run_bodies() {
    Item item;
    BodyNode* node;
    {
        QueueLock lock(graph_);
        lane_.has_spare = false;
        ++lane_.runners;
        node = take(item, lock);
    }
    body_start_ = ticks();
    turn_ends_ = body_start_ + turn();
    while (node) {
        Watch::catch_up(seat_);
        BodyNode* finished = std::exchange(node, run_one(*node, item));
        if (stopped())
            return item.leak();
        if (finished->rejects)
            finished->offer_room();
        if (graph_.store.needs_sweep())
            tidy();
        if (brisk_ && python_)
            expect_gil_handover(body_start_);
    }
    if (!trash_.empty())
        tidy();
    if (python_)
        run_deferred_frees();
    variables_.leave();
}

} // namespace pytbbobs
