#include "flow/dispatch/body_runner.hpp"

#include <thread>

namespace pytbbobs {
namespace {

// Below this, handing a body to another thread costs more than running it.
Ticks brief() { return microsecond; }
// How much recent history decides whether bodies are mostly brief.
Ticks history() { return 100 * microsecond; }
// After this long a runner lets the arena's other tasks, and other arenas, have its thread.
Ticks time_slice() { return 10'000 * microsecond; }
// The longest that a body which blocks among brief ones holds up the others.
constexpr double monitor_seconds = 0.001;
// A body that waits may pick up its graph's next runner, whose body waits too, and so on.
constexpr int deepest_nesting = 8;

} // namespace

[[gnu::noinline]] void QueueLock::spawn_and_notify() {
    for (unsigned index = 0; index < request_count_; ++index)
        BodyRunner::spawn_for(graph_, *requested_[index]);
    for (unsigned index = 0; index < notifier_count_; ++index)
        notifiers_[index]->notify();
}

auto BodyRunner::task(Graph& graph, ReadyQueue& ready_queue) {
    return [&graph, &ready_queue](LazyAttach& python) {
        BodyRunner(graph, ready_queue, python).start();
    };
}

void BodyRunner::spawn_for(Graph& graph, ReadyQueue& ready_queue) {
    spawn(graph, *ready_queue.arena, task(graph, ready_queue));
}

[[gnu::noinline]] bool BodyRunner::attach_now() {
    bool attached = pytbbobs::attach(python_);
    body_start_ = ticks(); // waiting for the GIL is not the body's time
    return attached;
}

void BodyRunner::start() {
    bool requeuing = must_requeue();
    IsolationTag isolation = graph_.isolation();
    // The task's own isolation is that of whichever of oneTBB's tasks spawned it.
    queue_.arena->try_execute(isolation, [&] {
        Frame frame(Frame::Kind::isolate, isolation);
        if (requeuing)
            requeue(graph_, *queue_.arena, task(graph_, queue_));
        else if (should_start())
            run_in(graph_.isolates_bodies ? new_isolation_tag() : isolation);
    });
}

void BodyRunner::run_in(IsolationTag isolation) {
    Frame frame(Frame::Kind::isolate, isolation);
    isolated(isolation, [this] { run_bodies(); });
}

bool BodyRunner::must_requeue() {
    const Frame* below = thread_.frame->outer;
    if (!below || graph_.cancelled())
        return false;
    bool foreign = below->kind == Frame::Kind::wait && below->isolation != no_isolation &&
                   below->isolation != graph_.isolation();
    if (!foreign && thread_.tasks_open(graph_) <= deepest_nesting)
        return false;
    --thread_.tasks_run;
    if (!foreign)
        std::this_thread::sleep_for(std::chrono::microseconds(200)); // it may come straight back
    return true;
}

// Whether this pending task is to run bodies now.
bool BodyRunner::should_start() {
    bool slice_expired, mostly_brief, needs_python;
    {
        QueueLock lock(graph_);
        slice_expired = std::exchange(queue_.slice_expired, false);
        if (queue_.ready.empty())
            return queue_.has_pending_task = false;
        mostly_brief = queue_.runners > 0 && queue_.brief_balance > 0 &&
                       ticks() - queue_.last_finish < history();
        needs_python = queue_.ready.back()->will_attach();
    }
    if (slice_expired || (mostly_brief && monitor_runners())) {
        requeue(graph_, *queue_.arena, task(graph_, queue_));
        return false;
    }
    if (mostly_brief) {
        QueueLock lock(graph_);
        if (queue_.ready.empty())
            return queue_.has_pending_task = false;
    }
    // Still counted as pending while it waits for the GIL, so that one thread queues for it, not
    // all.
    return !needs_python || attach();
}

// Watches the runners for a moment. True if they are still getting through brief bodies.
bool BodyRunner::monitor_runners() {
    Parker parker;
    WaitList::Entry entry(queue_.runners_gone.waiters, parker);
    Ticks start = ticks(), brief_before;
    {
        QueueLock lock(graph_);
        if (queue_.runners == 0)
            return false;
        queue_.runners_gone.armed = true;
        brief_before = queue_.brief_total;
    }
    parker.spin(20 * microsecond);
    parker.sleep(after(monitor_seconds));
    QueueLock lock(graph_);
    queue_.runners_gone.armed = false;
    return queue_.runners > 0 && 2 * (queue_.brief_total - brief_before) > ticks() - start;
}

inline BodyNode* BodyRunner::take(Item& item, QueueLock& lock) {
    auto& ready = queue_.ready;
    bool cancelled = graph_.cancelled();
    BodyNode* taken = nullptr;
    while (!taken && !ready.empty()) {
        BodyNode& node = *ready.back();
        if (cancelled) {
            node.discard(discarded_);
        } else if (node.can_run()) {
            item = node.take();
            ++node.running;
            taken = &node;
        }
        if (!node.can_run()) {
            node.in_ready_queue = false;
            ready.pop_back();
        }
    }
    if (!taken)
        leave(lock);
    else if (!ready.empty())
        lock.request_runner(queue_);
    return taken;
}

void BodyRunner::leave(QueueLock& lock) {
    queue_.last_finish = 0;
    if (--queue_.runners == 0)
        lock.notify(queue_.runners_gone);
    if (!queue_.ready.empty())
        lock.request_runner(queue_);
}

inline void BodyRunner::account(BodyNode& node, Ticks end, bool counted) {
    Ticks spent = end - body_start_;
    node.counters.calls.add_locked(counted);
    node.counters.busy_ticks.add_locked(spent);
    if (spent < brief()) {
        queue_.brief_total += spent;
        queue_.brief_balance = std::min(queue_.brief_balance + spent, history());
    } else {
        queue_.brief_balance = std::max(queue_.brief_balance - spent, -history());
        alternations_ = 0;
    }
    alternations_ += std::exchange(queue_.last_finisher, this) != this;
    queue_.last_finish = body_start_ = end;
    mostly_brief_ = queue_.brief_balance > 0;
}

// Going back to oneTBB would only pass the work from one dedicated thread to another.
[[gnu::noinline]] bool BodyRunner::can_renew_slice() const {
    DedicatedThreads* threads = queue_.arena->dedicated();
    return threads && !threads->are_wanted_elsewhere();
}

// Python's other threads still get their turn, which a body written in C never gives them.
[[gnu::noinline]] void BodyRunner::renew_slice() {
    if (python_)
        run_deferred_frees();
    detach();
    body_start_ = ticks();
    slice_ends_ = body_start_ + time_slice();
}

inline bool BodyRunner::should_yield(Ticks now) {
    if (now > slice_ends_ && !can_renew_slice())
        return queue_.slice_expired = true;
    // Threads that take turns at brief bodies only fight over the queues.
    bool contended = alternations_ > 32 && queue_.runners > 1 && queue_.brief_balance == history();
    return contended || (parker_ && parker_->woken());
}

[[gnu::noinline]] void BodyRunner::free_garbage() {
    if (!attach()) {
        for (Item& item : discarded_)
            item.leak();
        return;
    }
    discarded_.clear();
    graph_.store.free_released();
    body_start_ = ticks();
}

// Whether the node would be the next one taken anyway, if the item were queued for it.
inline bool BodyRunner::can_go_straight_to(const QueueingNode* next) const {
    return next && &next->ready_queue == &queue_ && !next->has_work() &&
           next->running < next->limit &&
           (queue_.ready.empty() || queue_.ready.back()->priority <= next->priority) &&
           !graph_.cancelled();
}

// Returns the one queue that the output goes into, or else sends it along the node's edges now.
inline ItemReceiver* BodyRunner::route(BodyNode& node, Item& item, BodyNode::Outcome& outcome) {
    bool skips_stages = item.kind() == Item::Kind::skipped || item.kind() == Item::Kind::failure;
    ItemReceiver* successor = skips_stages ? node.segment_output : node.output.item_receiver();
    if (item && !successor) {
        if (item.kind() == Item::Kind::shared || !node.is_sink()) {
            Graph::Deferral deferral(graph_, &queue_);
            outcome = node.deliver(item);
        }
        item.clear();
    }
    return successor;
}

inline BodyNode* BodyRunner::choose_next(Item& item, ItemReceiver* successor, bool yielding,
                                         QueueLock& lock) {
    if (item && !yielding && can_go_straight_to(successor->queueing_node)) {
        ++successor->queueing_node->running;
        if (!queue_.ready.empty())
            lock.request_runner(queue_);
        return successor->queueing_node;
    }
    if (item)
        successor->push(std::move(item), lock);
    if (!yielding)
        return take(item, lock);
    leave(lock);
    return nullptr;
}

// Runs the body and passes its output on. Returns the next node to run, with its input in `item`.
inline BodyNode* BodyRunner::run_one(BodyNode& node, Item& item) {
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
        trace::record({body_start_, end, trace::Kind::call, node.id, queue_.arena->observer().id,
                       static_cast<std::int32_t>(waiting), thread_.slot_index()});
    ItemReceiver* successor = route(node, item, outcome);

    QueueLock lock(graph_, &queue_);
    account(node, end, counted);
    --node.running;
    if (!had_input)
        node.finish(outcome, item, lock);
    lock.update(node);
    return choose_next(item, successor, should_yield(end), lock);
}

// Left to itself the compiler calls the small helpers on this path, which costs a trivial body a
// fifth of its time. The rare branches are marked noinline.
[[gnu::flatten]] void BodyRunner::run_bodies() {
    Item item;
    BodyNode* node;
    {
        QueueLock lock(graph_);
        queue_.has_pending_task = false;
        ++queue_.runners;
        node = take(item, lock);
    }
    body_start_ = ticks();
    slice_ends_ = body_start_ + time_slice();
    while (node) {
        ArenaObserver::sync_observers(thread_);
        BodyNode* finished = std::exchange(node, run_one(*node, item));
        if (stopped())
            return item.leak();
        if (finished->rejects)
            finished->reoffer_refused();
        if (graph_.store.has_released())
            free_garbage();
        if (node && body_start_ > slice_ends_ && can_renew_slice())
            renew_slice();
        if (mostly_brief_ && python_)
            expect_gil_handover(body_start_);
    }
    if (!discarded_.empty())
        free_garbage();
    if (python_)
        run_deferred_frees();
    variables_.leave();
}

} // namespace pytbbobs
