#include "flow/native_graph.hpp"

namespace pytbbobs {
struct GraphAccess;
}

// Every receiver<T> is a friend of graph.
template <> class tbb::detail::d2::receiver<pytbbobs::GraphAccess> {
  public:
    static auto& arena(graph& g) { return g.my_task_arena; }
    static auto& counter(graph& g) { return g.my_wait_context_vertex; }
    static auto& priorities(graph& g) { return g.my_priority_queue; }
};

namespace pytbbobs {
namespace {

using Access = tbb::flow::receiver<GraphAccess>;
using Vertex = tbb::detail::d1::wait_context_vertex;

// The counter lies at a fixed distance from the start of its graph.
std::atomic<std::ptrdiff_t> counter_offset{0};

} // namespace

// Takes the place of the graph's own counter, which libtbb reaches only by virtual calls.
class TaskCounter final : public Vertex {
    NativeGraph& owner() {
        auto* graph =
            reinterpret_cast<char*>(this) - counter_offset.load(std::memory_order_relaxed);
        return *reinterpret_cast<NativeGraph*>(graph);
    }
    void reserve(std::uint32_t count) override {
        set_threads_started(true);
        owner().arena_->stir();
        while (count--)
            owner().work_->hold();
    }
    void release(std::uint32_t count) override {
        for (Work& counted = *owner().work_; count--;)
            counted.release();
    }
};
static_assert(sizeof(TaskCounter) == sizeof(Vertex));

NativeGraph::NativeGraph(Work& work, Arena& arena) : graph_(task_context()), work_(&work) {
    delete Access::arena(graph_);
    move_to(arena);
    void* counter = &Access::counter(graph_);
    counter_offset = static_cast<char*>(counter) - reinterpret_cast<char*>(this);
    new (counter) TaskCounter;
}

// ~graph would enter the arena to wait. Nothing is left to wait for, or to free but this.
NativeGraph::~NativeGraph() { std::destroy_at(&Access::priorities(graph_)); }

void NativeGraph::move_to(Arena& arena) {
    arena_ = &arena;
    Access::arena(graph_) = &arena.native();
}

} // namespace pytbbobs
