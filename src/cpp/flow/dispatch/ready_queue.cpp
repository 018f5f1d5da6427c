#include "flow/dispatch/ready_queue.hpp"

#include "flow/dispatch/runner_task.hpp"

#include <algorithm>

namespace pytbbobs {
namespace {

Component* component_of(BodyNode* node) { return &node->component.root(); }

std::size_t one_in(std::size_t share, std::size_t size) { return (size + share - 1) / share; }

} // namespace

inline void ReadyQueue::add(const Entry& entry) {
    if (entry.priority < 0)
        return sources_.push_back(entry);
    nodes_.push_back(entry);
    std::push_heap(nodes_.begin(), nodes_.end());
}

inline ReadyQueue::Entry ReadyQueue::pop_node() {
    std::pop_heap(nodes_.begin(), nodes_.end());
    Entry entry = nodes_.back();
    nodes_.pop_back();
    return entry;
}

inline void ReadyQueue::publish() {
    size_.store(nodes_.size() + sources_.size(), relaxed);
    BodyNode* source = sources_.empty() ? nullptr : sources_.front().node;
    first_.store(nodes_.empty() ? source : nodes_.front().node, std::memory_order_release);
}

void ReadyQueue::push(BodyNode& node, Ticks now) {
    std::lock_guard lock(mutex_);
    latest_ = std::max(now, latest_ + 1);
    add({&node, latest_, node.priority});
    publish();
}

// Messages leave before more come in, so that memory stays level. Still, no source waits for ever:
// for a time slice, or for a second if it could be adding to a backlog.
inline bool ReadyQueue::is_source_due(Ticks now) {
    if (sources_.empty() || nodes_.empty())
        return !sources_.empty();
    Entry& source = sources_.front();
    const Entry& rival = nodes_.front();
    if (rival.priority > 0)
        return false;
    if (!source.behind_own_backlog && rival.node->counters.queued.get() > 1)
        source.behind_own_backlog = component_of(rival.node) == component_of(source.node);
    return now - source.since > (source.behind_own_backlog ? 100 : 1) * time_slice();
}

BodyNode* ReadyQueue::pop(Ticks now) {
    if (empty())
        return nullptr;
    std::lock_guard lock(mutex_);
    BodyNode* node = nullptr;
    if (is_source_due(now)) {
        node = sources_.front().node;
        sources_.pop_front();
    } else if (!nodes_.empty()) {
        node = pop_node().node;
    }
    publish();
    return node;
}

template <class Matches>
ReadyQueue::Entries ReadyQueue::extract_if(std::size_t most, Matches matches) {
    Entries found;
    auto extract = [&](const Entry& entry) {
        return found.size() < most && matches(entry) && (found.push_back(entry), true);
    };
    std::erase_if(nodes_, extract);
    std::erase_if(sources_, extract);
    std::make_heap(nodes_.begin(), nodes_.end());
    publish();
    return found;
}

void ReadyQueue::insert(const Entries& entries) {
    std::lock_guard lock(mutex_);
    for (const Entry& entry : entries)
        add(entry);
    publish();
}

[[gnu::noinline]] bool ReadyQueue::steal_from(ReadyQueue& victim, std::size_t share,
                                              Component* claimed) {
    Entries stolen;
    if (std::lock_guard lock(victim.mutex_); claimed) {
        stolen = victim.extract_if(one_in(share, victim.size_), [&](const Entry& entry) {
            return component_of(entry.node) != claimed;
        });
    } else {
        for (std::size_t left = one_in(share, victim.nodes_.size()); left > 0; --left)
            stolen.push_back(victim.pop_node());
        auto& sources = victim.sources_;
        auto end = sources.begin() + static_cast<long>(one_in(share, sources.size()));
        stolen.insert(stolen.end(), sources.begin(), end);
        sources.erase(sources.begin(), end);
        victim.publish();
    }
    insert(stolen);
    return !stolen.empty();
}

[[gnu::noinline]] void ReadyQueue::hand_over(Component& component, ReadyQueue& claimant) {
    std::unique_lock lock(mutex_);
    Entries entries = extract_if(
        SIZE_MAX, [&](const Entry& entry) { return component_of(entry.node) == &component; });
    lock.unlock();
    claimant.insert(entries);
    claimant.request_task();
}

[[gnu::noinline]] void ReadyQueue::spawn_task(bool replaces) {
    {
        std::lock_guard lock(mutex_);
        if (has_task() && !replaces)
            return;
        has_task_.store(!empty(), relaxed);
        if (empty())
            return;
    }
    RunnerTask::spawn_for(*this);
}

void ReadyQueue::forget_task() {
    std::lock_guard lock(mutex_);
    has_task_.store(false, relaxed);
}

Component* ReadyQueue::claimed(Ticks now) const {
    Component* component = claimed_.load(std::memory_order_acquire);
    return component && component->claimed_for(now) == this ? component : nullptr;
}

void ReadyQueue::claim(Component& component, const void* owner, Ticks now, Ticks progress,
                       bool exclusive) {
    component.claim(owner, *this, now, progress, exclusive);
    claimed_.store(&component, std::memory_order_release);
}

void ReadyQueue::end_claim(Component& component) {
    if (ReadyQueue* queue = component.end_claim())
        queue->claim_waiters.wake();
}

[[gnu::noinline]] bool ReadyQueue::reaches_beyond(Component& component) {
    auto reaches = [&](const auto& entries) {
        return std::any_of(entries.begin(), entries.begin() + std::min(std::ssize(entries), 16L),
                           [&](const Entry& e) { return component_of(e.node) != &component; });
    };
    std::lock_guard lock(mutex_);
    return reaches(nodes_) || reaches(sources_);
}

ReadyQueue& ReadyQueues::local() {
    return graph.has_priorities() ? shared_ : threads_.local(*this);
}

[[gnu::noinline]] void ReadyQueues::announce(BodyNode& node) {
    Ticks now = ticks();
    ReadyQueue* claimant = graph.has_priorities() ? nullptr : component_of(&node)->claimed_for(now);
    ReadyQueue& queue = claimant && &claimant->all == this ? *claimant : local();
    queue.push(node, now);
    queue.request_task();
}

[[gnu::noinline]] void ReadyQueues::rebalance(ReadyQueue& own, Ticks now) {
    threads_.for_each([&](ReadyQueue& queue) {
        bool blocked = now - queue.served_at.load(std::memory_order_relaxed) > time_slice();
        if ((&queue == &own || blocked) && !queue.empty())
            shared_.steal_from(queue, 1);
    });
    shared_.request_task();
}

std::size_t ReadyQueues::share_of(const ReadyQueue& victim) const {
    int threads = arena->concurrency;
    return static_cast<std::size_t>(&victim == &shared_ ? threads : std::min(threads, 2));
}

bool ReadyQueues::empty() const {
    bool empty = shared_.empty();
    threads_.for_each([&](const ReadyQueue& queue) { empty &= queue.empty(); });
    return empty;
}

} // namespace pytbbobs
