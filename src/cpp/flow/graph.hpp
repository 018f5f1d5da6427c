// A flow graph: its nodes, edges and messages, and the arena that it runs in.
#pragma once

#include "flow/dispatch/ready_queue.hpp"
#include "flow/ports.hpp"
#include "tbb_private/flow_graph.hpp"

#include <deque>
#include <map>

namespace pytbbobs {

// Python serialises the calls that change the graph's structure, and checks their arguments.
class Graph final : public Work, tbb_private::FlowGraph::TaskListener {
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
    ReadyQueue& ready_queue(const std::shared_ptr<Arena>& arena);

    void connect(Output& from, Input& to);
    void disconnect(Output& from, Input& to);
    // False if a task or another call is in the graph.
    bool try_reset(const std::shared_ptr<Arena>& arena, bool clear_edges);
    bool has_bodies_to_run();

    // Spans a call from Python that may start work.
    class Call;
    // Spans native code that may hold locks. Actions deferred inside it run when it ends, and its
    // owner then frees released messages.
    class Deferral;
    // Runs `action` soon, on a thread that holds none of the graph's locks.
    void when_unlocked(std::function<void()> action);

    // Whether a constrained arena's execute() is using this graph, which has no arena of its own.
    bool is_misplaced() const;
    void note_first_drop() { has_new_drop_ = true; }
    bool has_new_drop() const { return has_new_drop_.load(std::memory_order_relaxed); }
    bool take_new_drop() { return has_new_drop_.exchange(false); }
    void call_when_idle(PyObject* callback) { idle_callback_ = callback; }
    void notify_on_cancel(Notifier& notifier);
    int traverse(visitproc visit, void* arg) const;

    // Keeps a body that waits from running the graph's other bodies meanwhile. Set before use.
    bool isolates_bodies = false;
    MessageStore store;
    tbb_private::FlowGraph native;

  private:
    friend class QueueLock;
    void reset_edges(bool disconnect);
    // Returns the arenas that it used before.
    std::vector<std::shared_ptr<Arena>> move_to(const std::shared_ptr<Arena>& arena);
    void request_freeing();
    void on_task_created() noexcept override;
    void on_task_finished() noexcept override;
    void before_idle() noexcept override;
    void on_idle() noexcept override;
    void on_cancel() noexcept override;

    // The queue lock. It guards the ready queues, the body nodes' own queues, and a pipeline's
    // ends.
    alignas(64) tbb::spin_mutex queue_mutex_;
    alignas(64) std::deque<ReadyQueue> ready_queues_;
    std::vector<Notifier*> cancel_notifiers_; // under the queue lock
    std::vector<Ref> kept_;
    std::vector<std::unique_ptr<Node>> nodes_;
    std::map<std::pair<Output*, Input*>, Edge> edges_;
    std::atomic<bool> resetting_{false};
    std::atomic<bool> has_new_drop_{false};
    std::atomic<bool> implicit_;
    std::atomic<PyObject*> idle_callback_{nullptr};
    bool destroying_ = false;
};

class Graph::Deferral {
  public:
    explicit Deferral(Graph& graph, ReadyQueue* own_queue = nullptr);
    ~Deferral();
    Deferral(const Deferral&) = delete;
    // Null unless the innermost one on this thread is `graph`'s.
    static Deferral* of(const Graph& graph);

    ReadyQueue* const own_queue;

  private:
    friend class Graph;
    Graph& graph_;
    Deferral* outer_;
    std::vector<std::function<void()>> actions_;
};

class Graph::Call {
  public:
    explicit Call(Graph& graph);
    ~Call();
    Call(const Call&) = delete;

  private:
    Graph& graph_;
    std::optional<Deferral> deferral_;
};

inline QueueLock::QueueLock(Graph& graph, ReadyQueue* own_queue)
    : graph_(graph), own_queue_(own_queue) {
    graph.queue_mutex_.lock();
}

inline QueueLock::~QueueLock() {
    graph_.queue_mutex_.unlock();
    if (request_count_ | notifier_count_)
        spawn_and_notify();
}

} // namespace pytbbobs
