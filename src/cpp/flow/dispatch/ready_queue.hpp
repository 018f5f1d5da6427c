// The body nodes of one graph that are ready to run in one arena.
//
// oneTBB tasks, the runners, take one message at a time from them for as long as there are any,
// and keep the GIL in between. Whenever something is ready, one spare runner is on offer to
// oneTBB, so a body that blocks or lets go of the GIL holds up nothing but its own message.
#pragma once

#include "runtime/message.hpp"
#include "scheduler/task.hpp"

#include <array>

namespace pytbbobs {

class BodyNode;
class Graph;
class QueueingNode;
class Runner;

// Wakes a thread, or calls Python, when something guarded by the graph's queue lock changes.
struct Doorbell {
    bool armed = false; // under the queue lock
    WaitList waiters;
    std::atomic<PyObject*> callback{nullptr};
    std::atomic<std::uint64_t> rings{0};

    void ring() noexcept;
};

// All but `arena` are guarded by the graph's queue lock.
struct Lane {
    explicit Lane(std::shared_ptr<Arena> arena) : arena(std::move(arena)) {}

    std::shared_ptr<Arena> arena;
    std::vector<BodyNode*> ready; // by priority; the next to run is last
    int runners = 0;
    bool has_spare = false;
    bool turn_is_over = false; // the spare is to go behind the arena's other work

    // Rises with time spent in bodies too brief to be worth a second thread, and falls with
    // time spent in others.
    Ticks briskness = 0;
    Ticks brief_total = 0;
    Ticks last_finish = 0;
    const Runner* last_finisher = nullptr;
    Doorbell runners_gone;
};

// Holds a graph's queue lock. What must not be done under it is noted, and done on release.
class QueueLock {
  public:
    // `served` is a lane from which this thread is about to take work anyway.
    explicit QueueLock(Graph& graph, Lane* served = nullptr);
    ~QueueLock();
    QueueLock(const QueueLock&) = delete;

    // Lists the node as ready, if it is.
    void update(BodyNode& node);
    void offer_spare(Lane& lane);
    void ring(Doorbell& bell) {
        if (std::exchange(bell.armed, false))
            bells_[bell_count_++] = &bell;
    }

  private:
    void act();

    Graph& graph_;
    Lane* const served_;
    // One step touches at most a node, its successor, and a pipeline's two neighbouring feeders.
    std::array<Lane*, 4> spares_;
    std::array<Doorbell*, 4> bells_;
    unsigned spare_count_ = 0, bell_count_ = 0;
};

// Where an Item can go without being shared.
class Direct {
  public:
    virtual void push(Item&& item, QueueLock& lock) = 0;
    QueueingNode* queueing_node = nullptr; // if it is one

  protected:
    ~Direct() = default;
};

} // namespace pytbbobs
