// The tbb::flow::graph under oneTBB's nodes. All use of oneTBB's private graph members is here.
#pragma once

#include "scheduler/work.hpp"

#include <oneapi/tbb/flow_graph.h>

namespace pytbbobs {

// oneTBB's graph enters its arena to be built, reset and destroyed, takes one of an arena's 4095
// references, and tells only a blocked thread that it has gone idle. This one borrows the arena,
// and counts its tasks as part of a Work.
class NativeGraph {
  public:
    NativeGraph(Work& work, Arena& arena);
    ~NativeGraph();
    NativeGraph(const NativeGraph&) = delete;

    void move_to(Arena& arena);
    operator tbb::flow::graph&() { return graph_; }

  private:
    friend class TaskCounter;
    union {
        tbb::flow::graph graph_;
    };
    Work* work_;
    Arena* arena_;
};

} // namespace pytbbobs
