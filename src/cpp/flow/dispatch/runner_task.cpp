#include "flow/dispatch/runner_task.hpp"

#include <algorithm>

namespace pytbbobs {
namespace {

// How much recent time decides whether a thread's bodies are mostly brief.
Ticks brief_history() { return 100 * microsecond; }
// The longest that a body which blocks among brief ones holds up the others.
constexpr double watch_seconds = 0.001;
constexpr int most_watch_rounds = 50; // other libraries' tasks may be waiting too

} // namespace

thread_local RunnerTask::History RunnerTask::thread_history{};

RunnerTask::RunnerTask(ReadyQueue& victim, LazyAttach& python)
    : victim_(victim), graph_(victim.all.graph), arena_(*victim.all.arena), python_(python),
      messages_(graph_.store.local()), runner_(victim.all.local(), thread_, &python, variables_) {}

auto RunnerTask::task(ReadyQueue& victim, bool requeued) {
    return [&victim, requeued](LazyAttach& python) { RunnerTask(victim, python).start(requeued); };
}

void RunnerTask::spawn_for(ReadyQueue& ready_queue) {
    spawn(ready_queue.all.graph, *ready_queue.all.arena, task(ready_queue, false));
}

void RunnerTask::start(bool requeued) {
    bool misplaced = must_requeue();
    IsolationTag isolation = graph_.isolation();
    // The task's own isolation is that of whichever of oneTBB's tasks spawned it.
    arena_.try_execute(isolation, [&] {
        Frame frame(Frame::Kind::isolate, isolation);
        if (victim_.empty())
            return victim_.pass_task_on();
        if (misplaced || !should_start(requeued))
            return stopped() ? void() : requeue(graph_, arena_, task(victim_, true));
        Frame bodies(Frame::Kind::isolate,
                     graph_.isolates_bodies ? new_isolation_tag() : isolation);
        isolated(bodies.isolation, [this] { run_bodies(); });
    });
}

bool RunnerTask::must_requeue() {
    const Frame* below = thread_.frame->outer;
    if (!below || graph_.cancelled() || victim_.empty())
        return false;
    bool foreign = below->kind == Frame::Kind::wait && below->isolation != no_isolation &&
                   below->isolation != graph_.isolation();
    thread_.tasks_run -= foreign;
    return foreign;
}

bool RunnerTask::should_start(bool requeued) {
    // oneTBB prefers a thread's own tasks to the arena's queue, so a slice spans those too.
    Ticks now = runner_.now();
    if (requeued || now - history_.last_body > time_slice() / 10)
        history_.slice_ends = now + time_slice();
    else if (now > history_.slice_ends)
        return false;
    Component* claimed = victim_.claimed(now);
    return !claimed || !watch(*claimed);
}

// True if the claimant is still making progress when this thread is wanted elsewhere. Going back to
// oneTBB sooner would wake another thread for the task, which then spins for a millisecond.
bool RunnerTask::watch(Component& claimed) {
    Parker parker;
    WaitList::Entry entry(victim_.claim_waiters, parker);
    for (int round = 0; round < most_watch_rounds; ++round) {
        Ticks start = ticks(), before = claimed.progress();
        if (claimed.claimed_for(start) != &victim_ || victim_.reaches_beyond(claimed))
            return false;
        parker.sleep(after(watch_seconds));
        Ticks now = ticks();
        if (stopped() || 2 * (claimed.progress() - before) < now - start)
            return stopped();
        DedicatedThreads* threads = arena_.dedicated();
        if ((parker_ && parker_->woken()) || permits::limited() || victim_.empty() ||
            (threads ? threads->are_wanted_elsewhere() : arena_.sharing.is_thread_wanted()))
            break;
    }
    return true;
}

inline BodyNode* RunnerTask::take_from(BodyNode& node, Item& item, bool uses_entry) {
    NodeLock lock(node, &runner_);
    node.entries -= uses_entry;
    if (graph_.cancelled())
        node.discard(discarded_);
    if (!node.can_run())
        return nullptr;
    item = node.take();
    ++node.running;
    origin_ = &node;
    hops_left_ = node.component.root().size();
    return &node;
}

inline BodyNode* RunnerTask::take_listed(Item& item) {
    while (BodyNode* node = runner_.queue.pop(runner_.now()))
        if (take_from(*node, item, true))
            return node;
    return nullptr;
}

BodyNode* RunnerTask::take_first(Item& item) {
    // The task is still counted as pending while it waits for the GIL, so that one thread queues
    // for that, not all.
    if (BodyNode* first = victim_.first(); first && first->will_attach() && !runner_.attach())
        return nullptr;
    runner_.restart_clock();
    if (&victim_ == &runner_.queue) {
        victim_.forget_task();
        return take_listed(item);
    }
    Component* claimed = victim_.claimed(runner_.now());
    if (claimed && !victim_.reaches_beyond(*claimed))
        claimed = nullptr;
    // Stale entries are used up first, so that they wake no more threads.
    BodyNode* node = nullptr;
    while (!node && runner_.queue.steal_from(victim_, victim_.all.share_of(victim_), claimed))
        node = take_listed(item);
    victim_.pass_task_on();
    return node;
}

// A thread that keeps coming back to one node leaves its entry where it is, and so takes no lock
// but the node's.
inline BodyNode* RunnerTask::take_next(Item& item) {
    ReadyQueue& queue = runner_.queue;
    if (Component* component = std::exchange(giving_way_in_, nullptr)) {
        ReadyQueue* claimant = component->claimed_for(runner_.now());
        if (claimant == &queue)
            return nullptr;
        if (claimant && &claimant->all == &queue.all) {
            queue.hand_over(*component, *claimant);
            return take_listed(item);
        }
    }
    if (BodyNode* only = queue.only(); only && queue.has_task() && take_from(*only, item, false))
        return only;
    if (BodyNode* listed = take_listed(item))
        return listed;
    return take_from(*origin_, item, false);
}

// A message moves on while it is in the cache, until it could only be going round a cycle.
inline bool RunnerTask::go_straight_to(QueueingNode* next, Item& item) {
    if (!next || &next->ready_queues != &victim_.all || graph_.cancelled())
        return false;
    if (BodyNode* first = runner_.queue.first(); first && first->priority > next->priority)
        return false;
    if (hops_left_ == 0)
        return false;
    --hops_left_;
    NodeLock lock(*next, &runner_);
    if (item && (next->available > 0 || next->running == next->limit))
        next->enqueue(std::move(item));
    if (!item && !next->can_run())
        return false;
    if (!item)
        item = next->take();
    ++next->running;
    // In a long chain, finding each node costs more than running it.
    if (ItemReceiver* after_next = next->output.item_receiver()) {
        __builtin_prefetch(after_next);
        auto distance = reinterpret_cast<char*>(static_cast<ItemReceiver*>(next)) -
                        reinterpret_cast<char*>(next);
        for (; distance > 0; distance -= 64)
            __builtin_prefetch(reinterpret_cast<char*>(after_next) - distance);
    }
    return true;
}

inline void RunnerTask::account(BodyNode& node) {
    Ticks spent = runner_.last_duration();
    bool brief = spent < brief_body();
    history_.brief_balance = std::clamp(history_.brief_balance + (brief ? spent : -spent),
                                        -brief_history(), brief_history());
    brief_since_review_ += brief ? spent : 0;
    if (runner_.now() > next_review_)
        review_claim(node.component.root());
    if (history_.brief_balance > 0 && python_)
        expect_gil_handover(runner_.now());
}

[[gnu::noinline]] void RunnerTask::review_claim(Component& component) {
    Ticks now = runner_.now(), progress = std::exchange(brief_since_review_, 0);
    next_review_ = now + 20 * microsecond;
    runner_.queue.served_at.store(now, std::memory_order_relaxed);
    bool brief = history_.brief_balance > 0;
    if (!brief || claimed_ != &component)
        end_claim();
    ReadyQueue* claimant = component.claimed_for(now);
    if (claimant && component.owner() != this && &claimant->all == &victim_.all) {
        giving_way_in_ = brief || component.is_exclusive() ? &component : nullptr;
    } else if (brief) {
        claimed_ = &component;
        runner_.queue.claim(component, this, now, progress, false);
    }
}

void RunnerTask::end_claim() {
    if (Component* component = std::exchange(claimed_, nullptr);
        component && component->owner() == this)
        ReadyQueue::end_claim(*component);
}

inline bool RunnerTask::should_leave() {
    return (parker_ && parker_->woken()) || (runner_.now() > history_.slice_ends && !renew_slice());
}

// True where going back to oneTBB would only pass the work from one dedicated thread to another.
[[gnu::noinline]] bool RunnerTask::renew_slice() {
    DedicatedThreads* threads = arena_.dedicated();
    if (!threads || threads->are_wanted_elsewhere())
        return false;
    history_.slice_ends = runner_.now() + time_slice();
    return owes_gil_ = true;
}

// Python's other threads still get their turn, which a body written in C never gives them.
[[gnu::noinline]] void RunnerTask::yield_gil() {
    owes_gil_ = false;
    runner_.queue.request_task();
    if (python_)
        run_deferred_frees();
    runner_.detach();
    runner_.restart_clock();
}

[[gnu::noinline]] void RunnerTask::free_garbage() {
    runner_.queue.request_task();
    if (!runner_.attach()) {
        for (Item& item : discarded_)
            item.leak();
        return;
    }
    discarded_.clear();
    graph_.store.free_released(messages_);
    runner_.restart_clock();
}

// Returns the next node to run, with its input in `item`.
inline BodyNode* RunnerTask::run_and_choose(BodyNode& node, Item& item) {
    ItemReceiver* successor = runner_.run(node, item);
    if (stopped())
        return nullptr;
    account(node);
    if (node.rejects) {
        Graph::Deferral deferral(graph_, &runner_);
        node.inputs[0]->reoffer_refused();
    }
    bool leaving = should_leave();
    if (successor && !leaving && go_straight_to(successor->queueing_node, item))
        return successor->queueing_node;
    if (item)
        successor->push(std::move(item), &runner_);
    else if (successor)
        NodeLock lists(*successor->queueing_node, &runner_);
    return leaving ? nullptr : take_next(item);
}

// Left to itself the compiler calls the small helpers on this path, which costs a trivial body a
// fifth of its time. The rare branches are marked noinline.
[[gnu::flatten]] void RunnerTask::run_bodies() {
    Graph::RunningBodies running(graph_);
    Item item;
    for (BodyNode* node = take_first(item); node && !stopped();) {
        if (ArenaObserver::is_out_of_date(thread_)) {
            runner_.queue.request_task(); // a hook may block
            ArenaObserver::sync_observers(thread_);
        }
        node = run_and_choose(*node, item);
        if (messages_.has_released() && !stopped())
            free_garbage();
        if (node && owes_gil_)
            yield_gil();
    }
    if (stopped())
        return item.leak();
    end_claim();
    history_.last_body = runner_.now();
    thread_history = history_;
    if (runner_.now() > history_.slice_ends)
        victim_.all.rebalance(runner_.queue, runner_.now());
    runner_.queue.request_task();
    if (!discarded_.empty())
        free_garbage();
    if (python_)
        run_deferred_frees();
    variables_.leave();
}

} // namespace pytbbobs
