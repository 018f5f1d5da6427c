// The oneTBB task that runs a lane's bodies. lane.hpp explains the scheme.
#pragma once

#include "flow/body_node.hpp"
#include "runtime/context_vars.hpp"

namespace pytbbobs {

class Runner {
  public:
    // Gives oneTBB the lane's spare.
    static void offer(Graph& graph, Lane& lane);

    // For bodies. False once the library has stopped.
    bool attach() { return python_ ? static_cast<bool>(*python_) : attach_now(); }
    void detach() {
        variables_.leave();
        python_.reset();
    }
    bool enter(PyObject* variables) { return variables_.enter(variables); }

  private:
    Runner(Graph& graph, Lane& lane, LazyAttach& python)
        : graph_(graph), lane_(lane), python_(python) {}
    static auto task(Graph& graph, Lane& lane);

    bool attach_now();
    void start();
    bool must_decline();
    bool is_wanted();
    bool doze();
    void run_in(Region region);
    void run_bodies();
    BodyNode* run_one(BodyNode& node, Item& item);
    bool can_go_straight_to(const QueueingNode* next) const;
    BodyNode* take(Item& item, QueueLock& lock);
    void leave(QueueLock& lock);
    void account(BodyNode& node, Ticks end, bool counted);
    bool should_yield(Ticks now);
    void tidy();

    Graph& graph_;
    Lane& lane_;
    LazyAttach& python_;
    Seat& seat_ = Seat::here();
    const Waiter* const waiter_ = Waiter::innermost();
    ContextScope variables_;
    std::vector<Item> trash_;
    Ticks turn_ends_ = 0;
    Ticks body_start_ = 0;
    int interleavings_ = 0;
    bool brisk_ = false;
};

} // namespace pytbbobs
