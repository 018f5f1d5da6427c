// A flow graph: its nodes, edges and messages, and the arena that it runs in.
#pragma once

#include "flow/lane.hpp"
#include "flow/native_graph.hpp"
#include "flow/ports.hpp"

#include <deque>
#include <map>

namespace pytbbobs {

// Python serialises the calls that change the graph's structure, and checks their arguments.
class Graph final : public Work {
  public:
    explicit Graph(std::shared_ptr<Arena> arena);
    ~Graph() override;

    template <class Kind, class... Arguments> Kind& add(Arguments&&... arguments) {
        require_running();
        auto node = std::make_unique<Kind>(*this, std::forward<Arguments>(arguments)...);
        return static_cast<Kind&>(*nodes_.emplace_back(std::move(node)));
    }
    // Borrowed for as long as the graph lives.
    PyObject* keep(Ref object) { return kept_.emplace_back(std::move(object)).get(); }
    // Null stands for the graph's own arena.
    Lane& lane(const std::shared_ptr<Arena>& arena);

    void connect(Output& from, Input& to);
    void disconnect(Output& from, Input& to);
    // False if a task or another call is in the graph.
    bool try_reset(const std::shared_ptr<Arena>& arena, bool clear_edges);
    bool has_bodies_to_run();

    // Spans a call from Python that may start work.
    class Call;
    // Spans native code that promises to run errands, and to see to the store, when it ends.
    class Driver;
    // Runs `errand` soon, on a thread that holds none of the graph's locks.
    void when_unlocked(std::function<void()> errand);

    // Whether a constrained arena's execute() is using this graph, which has no arena of its own.
    bool is_misplaced() const;
    void note_first_drop() { has_new_drop_ = true; }
    bool has_new_drop() const { return has_new_drop_.load(std::memory_order_relaxed); }
    bool take_new_drop() { return has_new_drop_.exchange(false); }
    void call_when_idle(PyObject* callback) { idle_callback_ = callback; }
    void ring_on_cancel(Doorbell& bell);
    int traverse(visitproc visit, void* arg) const;

    // Keeps a body that waits from running the graph's other bodies meanwhile. Set before use.
    bool isolates_bodies = false;
    Store store;
    NativeGraph native;

  private:
    friend class QueueLock;
    void request_sweep();
    void before_idle() noexcept override;
    void on_idle() noexcept override;
    void on_cancel() noexcept override;

    alignas(64) tbb::spin_mutex queue_mutex_;
    alignas(64) std::deque<Lane> lanes_;
    std::vector<Doorbell*> cancel_bells_; // under the queue lock
    std::vector<Ref> kept_;
    std::vector<std::unique_ptr<Node>> nodes_;
    std::map<std::pair<Output*, Input*>, Edge> edges_;
    std::atomic<bool> resetting_{false};
    std::atomic<bool> has_new_drop_{false};
    std::atomic<bool> implicit_;
    std::atomic<PyObject*> idle_callback_{nullptr};
    bool dying_ = false;
};

class Graph::Driver {
  public:
    explicit Driver(Graph& graph, Lane* served = nullptr);
    ~Driver();
    Driver(const Driver&) = delete;
    // Null unless the innermost driver on this thread is `graph`'s.
    static Driver* of(const Graph& graph);

    Lane* const served;

  private:
    friend class Graph;
    Graph& graph_;
    Driver* outer_;
    std::vector<std::function<void()>> errands_;
};

class Graph::Call {
  public:
    explicit Call(Graph& graph);
    ~Call();
    Call(const Call&) = delete;

  private:
    Graph& graph_;
    std::optional<Driver> driver_;
};

inline QueueLock::QueueLock(Graph& graph, Lane* served) : graph_(graph), served_(served) {
    graph.queue_mutex_.lock();
}

inline QueueLock::~QueueLock() {
    graph_.queue_mutex_.unlock();
    if (spare_count_ | bell_count_)
        act();
}

} // namespace pytbbobs
