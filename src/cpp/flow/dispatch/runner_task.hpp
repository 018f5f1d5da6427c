// The oneTBB task that a ReadyQueue has pending. It decides whether this thread joins in, which
// node runs next, and when the thread goes back to oneTBB.
#pragma once

#include "flow/dispatch/body_runner.hpp"

namespace pytbbobs {

// Below this, handing a body to another thread costs more than running it.
inline Ticks brief_body() { return microsecond; }

class RunnerTask {
  public:
    static void spawn_for(ReadyQueue& ready_queue);

  private:
    // What a thread carries from one of these tasks to the next.
    struct History {
        Ticks slice_ends, last_body;
        Ticks brief_balance; // rises with time spent in brief bodies, and falls with other time
    };

    RunnerTask(ReadyQueue& victim, LazyAttach& python);
    static auto task(ReadyQueue& victim, bool requeued);

    void start(bool requeued);
    bool must_requeue();
    bool should_start(bool requeued);
    bool watch(Component& claimed);

    void run_bodies();
    BodyNode* take_first(Item& item);
    BodyNode* take_from(BodyNode& node, Item& item, bool uses_entry);
    BodyNode* take_listed(Item& item);
    BodyNode* take_next(Item& item);
    bool go_straight_to(QueueingNode* next, Item& item);
    BodyNode* run_and_choose(BodyNode& node, Item& item);

    void account(BodyNode& node);
    void review_claim(Component& component);
    void end_claim();
    bool should_leave();
    bool renew_slice();
    void yield_gil();
    void free_garbage();

    static thread_local History thread_history;

    ReadyQueue& victim_; // whose task this is
    Graph& graph_;
    Arena& arena_;
    LazyAttach& python_;
    ThreadContext& thread_ = ThreadContext::here();
    const Parker* const parker_ = Parker::innermost();
    MessageShard& messages_;
    ContextScope variables_;
    BodyRunner runner_;
    std::vector<Item> discarded_;
    History history_ = thread_history;

    BodyNode* origin_ = nullptr; // where the message in hand was taken
    std::size_t hops_left_ = 0;
    Ticks next_review_ = 0, brief_since_review_ = 0;
    Component* claimed_ = nullptr;
    Component* giving_way_in_ = nullptr;
    bool owes_gil_ = false;
};

} // namespace pytbbobs
