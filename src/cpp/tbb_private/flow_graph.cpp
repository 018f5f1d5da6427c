#include "tbb_private/flow_graph.hpp"

#include "tbb_private/task.hpp"

namespace pytbbobs::tbb_private {
struct GraphAccess;
}

// Every receiver<T> is a friend of graph.
template <> class tbb::detail::d2::receiver<pytbbobs::tbb_private::GraphAccess> {
  public:
    static auto& arena(graph& g) { return g.my_task_arena; }
    static auto& counter(graph& g) { return g.my_wait_context_vertex; }
    static auto& priorities(graph& g) { return g.my_priority_queue; }

    static_assert(std::is_same_v<decltype(graph::my_task_arena), task_arena*>);
    static_assert(std::is_same_v<decltype(graph::my_wait_context_vertex), d1::wait_context_vertex>);

    // ~graph is never run, so a member that is not listed here might leak or dangle.
    struct KnownMembers : graph_proxy {
        d1::wait_context_vertex counter;
        task_group_context* context;
        bool flags[4];
        graph_node *first_node, *last_node;
        spin_mutex nodes_mutex;
        task_arena* arena;
        decltype(graph::my_priority_queue) priorities;
    };
    static_assert(sizeof(graph) == sizeof(KnownMembers), "tbb::flow::graph has other members");
};

namespace pytbbobs::tbb_private {
namespace {

using Access = tbb::flow::receiver<GraphAccess>;

// The counter lies at a fixed distance from the start of its graph.
std::atomic<std::ptrdiff_t> counter_offset{0};

} // namespace

// Takes the place of the graph's own counter, which libtbb reaches only by virtual calls.
class FlowGraph::TaskCounter final : public d1::wait_context_vertex {
    TaskListener& listener() {
        auto* graph =
            reinterpret_cast<char*>(this) - counter_offset.load(std::memory_order_relaxed);
        return *reinterpret_cast<FlowGraph*>(graph)->listener_;
    }
    void reserve(std::uint32_t count) override {
        while (count--)
            listener().on_task_created();
    }
    void release(std::uint32_t count) override {
        for (TaskListener& told = listener(); count--;)
            told.on_task_finished();
    }
};

FlowGraph::FlowGraph(TaskListener& listener, tbb::task_arena& arena)
    : graph_(task_context()), listener_(&listener) {
    static_assert(sizeof(TaskCounter) == sizeof(d1::wait_context_vertex));
    static_assert(alignof(TaskCounter) == alignof(d1::wait_context_vertex));
    delete Access::arena(graph_);
    move_to(arena);
    void* counter = &Access::counter(graph_);
    counter_offset = static_cast<char*>(counter) - reinterpret_cast<char*>(this);
    new (counter) TaskCounter;
}

// ~graph would enter the arena to wait. Nothing is left to wait for, or to free but this.
FlowGraph::~FlowGraph() { std::destroy_at(&Access::priorities(graph_)); }

void FlowGraph::move_to(tbb::task_arena& arena) { Access::arena(graph_) = &arena; }

} // namespace pytbbobs::tbb_private
