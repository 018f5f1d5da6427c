// The body nodes of one graph that are ready to run in one arena.
//
// oneTBB tasks, the runners, take one message at a time from them for as long as there are any, and
// keep the GIL in between. Whenever something is ready, one more runner is pending in oneTBB, so a
// body that blocks or lets go of the GIL holds up nothing but its own message.
#pragma once

#include "python/message.hpp"
#include "tasks/task.hpp"
#include "wait/notifier.hpp"

#include <array>

namespace pytbbobs {

class BodyNode;
class Graph;
class QueueingNode;
class BodyRunner;

// All but `arena` are guarded by the graph's queue lock.
struct ReadyQueue {
    explicit ReadyQueue(std::shared_ptr<Arena> arena) : arena(std::move(arena)) {}

    std::shared_ptr<Arena> arena;
    std::vector<BodyNode*> ready; // by priority; the next to run is last
    int runners = 0;
    bool has_pending_task = false;
    bool slice_expired = false; // the pending task is to go behind the arena's other work

    // Rises with time spent in bodies too brief to be worth a second thread, and falls with
    // time spent in others.
    Ticks brief_balance = 0;
    Ticks brief_total = 0; // all time spent in brief bodies
    Ticks last_finish = 0;
    const BodyRunner* last_finisher = nullptr;
    Notifier runners_gone;
};

// Holds a graph's queue lock. What must not be done under it is noted, and done on release.
class QueueLock {
  public:
    // `own_queue` is a queue from which this thread is about to take work anyway.
    explicit QueueLock(Graph& graph, ReadyQueue* own_queue = nullptr);
    ~QueueLock();
    QueueLock(const QueueLock&) = delete;

    // Lists the node as ready, if it is.
    void update(BodyNode& node);
    void request_runner(ReadyQueue& ready_queue);
    void notify(Notifier& notifier) {
        if (std::exchange(notifier.armed, false))
            notifiers_[notifier_count_++] = &notifier;
    }

  private:
    void spawn_and_notify();

    Graph& graph_;
    ReadyQueue* const own_queue_;
    // One step touches at most a node, its successor, and a pipeline's two neighbouring inputs.
    std::array<ReadyQueue*, 4> requested_;
    std::array<Notifier*, 4> notifiers_;
    unsigned request_count_ = 0, notifier_count_ = 0;
};

// Where an Item can go without being shared.
class ItemReceiver {
  public:
    virtual void push(Item&& item, QueueLock& lock) = 0;
    QueueingNode* queueing_node = nullptr; // if it is one

  protected:
    ~ItemReceiver() = default;
};

} // namespace pytbbobs
