// The body nodes that are ready to run. Each thread has a queue for each graph and arena.
//
// A queue that is not empty has one oneTBB task pending, in the deque of the thread that filled
// it. Its own thread takes one message after another without a task. A thread that steals the task
// takes half of the entries, and leaves a new task for the rest, so threads join in a tree and a
// body that blocks holds up nothing but its own message.
//
// An entry stands for one message, and may be stale: the node's lock decides who gets a message.
#pragma once

#include "flow/component.hpp"
#include "platform/per_thread.hpp"
#include "tasks/task.hpp"

#include <deque>

namespace pytbbobs {

class BodyNode;
class Graph;
class ReadyQueues;

// After this long a thread lets other nodes, the arena's other tasks and other arenas have it.
inline Ticks time_slice() { return 10'000 * microsecond; }

class ReadyQueue {
  public:
    explicit ReadyQueue(ReadyQueues& all) : all(all) {}

    // After any of the calls that add entries, call request_task() before anything that may block.
    void push(BodyNode& node, Ticks now);
    // The highest priority first, and the oldest of equals. Null if there is none.
    BodyNode* pop(Ticks now);
    // Takes one in `share` of the other queue's entries, passing over those of `claimed`.
    bool steal_from(ReadyQueue& victim, std::size_t share, Component* claimed = nullptr);
    void hand_over(Component& component, ReadyQueue& claimant);

    void request_task() {
        if (!empty() && !has_task())
            spawn_task(false);
    }
    // For the pending task, once it has started. It ends its turn with one of these two.
    void pass_task_on() { spawn_task(true); }
    void forget_task();

    // These take no lock, so the answer may be out of date.
    bool empty() const { return size_.load(relaxed) == 0; }
    bool has_task() const { return has_task_.load(relaxed); }
    BodyNode* first() const { return first_.load(std::memory_order_acquire); }
    BodyNode* only() const { return size_.load(relaxed) == 1 ? first() : nullptr; }

    // The component that this queue's thread has claimed, if any.
    Component* claimed(Ticks now) const;
    void claim(Component& component, const void* owner, Ticks now, Ticks progress, bool exclusive);
    static void end_claim(Component& component);
    // Whether any of the first few entries lies outside the component.
    bool reaches_beyond(Component& component);

    ReadyQueues& all;
    std::atomic<Ticks> served_at{0}; // when its own thread was last seen to finish a body
    WaitList claim_waiters;

  private:
    static constexpr auto relaxed = std::memory_order_relaxed;
    struct Entry {
        BodyNode* node;
        Ticks since;
        int priority;
        bool behind_own_backlog = false; // for a source
        bool operator<(const Entry& other) const {
            return priority != other.priority ? priority < other.priority : since > other.since;
        }
    };
    using Entries = std::vector<Entry>;

    void spawn_task(bool replaces);
    void insert(const Entries& entries);
    // These are called under the lock.
    void add(const Entry& entry);
    Entry pop_node();
    bool is_source_due(Ticks now);
    template <class Matches> Entries extract_if(std::size_t most, Matches matches);
    void publish();

    tbb::spin_mutex mutex_;     // guards the next three, and changes to the three after them
    Entries nodes_;             // a heap
    std::deque<Entry> sources_; // which go last, and take turns
    Ticks latest_ = 0;
    std::atomic<std::size_t> size_{0};
    std::atomic<BodyNode*> first_{nullptr};
    std::atomic<bool> has_task_{false};
    std::atomic<Component*> claimed_{nullptr};
};

// One graph's ready queues in one arena.
class ReadyQueues {
  public:
    ReadyQueues(Graph& graph, std::shared_ptr<Arena> arena)
        : graph(graph), arena(std::move(arena)) {}

    // This thread's. In a graph with priorities that is the shared one, which orders them all.
    ReadyQueue& local();
    // For a thread that is not about to run the node itself.
    void announce(BodyNode& node);
    // At the end of a time slice. Puts this thread's entries, and those of threads that are
    // blocked, into the shared queue, where the oldest come first. That evens out the shares.
    void rebalance(ReadyQueue& own, Ticks now);
    // One in this many of the queue's entries go to a thread that steals its task.
    std::size_t share_of(const ReadyQueue& victim) const;
    bool empty() const;

    Graph& graph;
    std::shared_ptr<Arena> arena;

  private:
    PerThread<ReadyQueue> threads_;
    alignas(64) ReadyQueue shared_{*this};
};

} // namespace pytbbobs
