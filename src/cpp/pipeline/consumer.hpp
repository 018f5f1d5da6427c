// The thread that reads a pipeline's results in a `for` loop.
//
// Handing brief work to another thread costs more than doing it. So once the stages have proved
// brief, the consumer claims their component (flow/component.hpp) and runs the item that it is
// waiting for. It never runs a later one, which might block on something that its loop has yet to
// do. When it stalls, in a stage or in its own loop, the claim lapses and the arena reads ahead.
#pragma once

#include "pipeline/segment.hpp"

namespace pytbbobs {

class Consumer final : public Node {
  public:
    // `stages` are the nodes that have to prove brief. With none, the consumer runs nothing.
    Consumer(Graph& graph, SegmentInput& source, SegmentOutput& output,
             std::vector<const Node*> stages);

    // Null at the end, or once the graph is cancelled. A failure is raised in its turn.
    Ref next();
    int traverse(visitproc visit, void* arg) const override;

  private:
    using Found = SegmentOutput::Found;
    Found take_or_run(Item& item, ThreadContext& thread);
    void await_items(std::uint64_t notifications, bool gathers);
    void review(Ticks now);
    void judge_stages();
    void let_others_run();

    SegmentInput& source_;
    SegmentOutput& output_;
    const std::vector<const Node*> stages_;
    ContextScope variables_;

    bool runs_stages_ = false;
    bool gathers_ = false; // it sleeps until several items are there
    int brief_samples_ = 0;
    unsigned steps_ = 0, waits_until_gathering_ = 0;
    Ticks reviewed_at_ = ticks(), let_others_run_at_ = reviewed_at_;
    std::int64_t calls_judged_ = 0, busy_judged_ = 0;
};

} // namespace pytbbobs
