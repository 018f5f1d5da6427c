// The tbb::flow::graph under oneTBB's own nodes.
//
// The public one enters its arena to be built, reset and destroyed, takes one of that arena's 4095
// references, and tells only a blocked thread that it has gone idle. This one borrows the arena,
// and reports its tasks to a listener.
#pragma once

#include <oneapi/tbb/flow_graph.h>

namespace pytbbobs::tbb_private {

class FlowGraph {
  public:
    class TaskListener {
      public:
        virtual void on_task_created() noexcept = 0;
        // May destroy the graph.
        virtual void on_task_finished() noexcept = 0;

      protected:
        ~TaskListener() = default;
    };

    FlowGraph(TaskListener& listener, tbb::task_arena& arena);
    ~FlowGraph();
    FlowGraph(const FlowGraph&) = delete;

    // Only while the graph has no task.
    void move_to(tbb::task_arena& arena);
    operator tbb::flow::graph&() { return graph_; }

  private:
    class TaskCounter;
    union {
        tbb::flow::graph graph_;
    };
    TaskListener* listener_;
};

} // namespace pytbbobs::tbb_private
