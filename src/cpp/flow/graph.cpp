#include "flow/graph.hpp"

#include <algorithm>
#include <thread>

namespace pytbbobs {
namespace {

thread_local Graph::Driver* innermost_driver = nullptr;

} // namespace

Graph::Graph(std::shared_ptr<Arena> arena)
    : store([this] { request_sweep(); }), native(*this, *arena), implicit_(arena->implicit) {
    lanes_.emplace_back(arena);
    use_arena(arena);
}

Graph::~Graph() {
    dying_ = true;
    // Tasks and locks may have been abandoned in the nodes.
    if (forked())
        for (auto& node : nodes_)
            static_cast<void>(node.release());
    nodes_.clear();
    store.sweep();
}

Lane& Graph::lane(const std::shared_ptr<Arena>& arena) {
    auto found = std::ranges::find(lanes_, arena ? arena : lanes_.front().arena, &Lane::arena);
    if (found != lanes_.end())
        return *found;
    use_arena(arena);
    return lanes_.emplace_back(arena);
}

void Graph::connect(Output& from, Input& to) {
    Call call(*this);
    from.connect(edges_.try_emplace({&from, &to}, from, to).first->second);
    from.node.offer_again();
}

void Graph::disconnect(Output& from, Input& to) {
    Call call(*this);
    from.disconnect(edges_.at({&from, &to}));
}

bool Graph::try_reset(const std::shared_ptr<Arena>& arena, bool clear_edges) {
    // Whatever can run Python is destroyed after the graph has been opened again.
    std::vector<std::shared_ptr<Arena>> old_arenas;
    std::vector<Item> trash;
    Call call(*this);
    resetting_ = true;
    bool alone = held_only_by_caller();
    if (alone) {
        for (auto& [ends, edge] : edges_) {
            if (clear_edges && edge.connected())
                edge.from.disconnect(edge);
            edge.reset();
        }
        old_arenas = take_arenas();
        lanes_.front().arena = arena;
        for (Lane& lane : lanes_)
            use_arena(lane.arena);
        native.move_to(*arena);
        implicit_ = arena->implicit;
        for (auto& node : nodes_) {
            node->reset(trash);
            node->counters.queued.set(0);
        }
        std::erase_if(edges_, [](const auto& entry) { return !entry.second.connected(); });
        uncancel();
    }
    resetting_ = false;
    return alone;
}

bool Graph::has_bodies_to_run() {
    require_running();
    QueueLock lock(*this);
    return std::ranges::any_of(lanes_,
                               [](Lane& lane) { return lane.runners || !lane.ready.empty(); });
}

void Graph::when_unlocked(std::function<void()> errand) {
    if (Driver* driver = Driver::of(*this))
        return driver->errands_.push_back(std::move(errand));
    spawn(*this, *lanes_.front().arena, [this, errand = std::move(errand)](LazyAttach& python) {
        {
            Driver driver(*this);
            errand();
        }
        if (store.needs_sweep() && attach(python))
            store.sweep();
    });
}

void Graph::request_sweep() {
    if (!dying_ && !Driver::of(*this) && !store.is_being_swept_here())
        when_unlocked([] {});
}

bool Graph::is_misplaced() const {
    if (!implicit_.load(std::memory_order_relaxed))
        return false;
    const Seat& seat = Seat::here();
    const Frame* frame = seat.frame;
    while (frame && frame->kind == Frame::Kind::isolate)
        frame = frame->outer;
    return frame && frame->kind == Frame::Kind::execute && seat.stay->watch->constrained;
}

void Graph::before_idle() noexcept {
    Frame frame(Frame::Kind::task, Seat::here().region(), this);
    store.sweep();
}

void Graph::on_idle() noexcept {
    if (PyObject* callback = idle_callback_.exchange(nullptr); callback && !call(callback))
        report(take_exception(), callback);
}

void Graph::ring_on_cancel(Doorbell& bell) {
    QueueLock lock(*this);
    cancel_bells_.push_back(&bell);
}

void Graph::on_cancel() noexcept {
    std::vector<Doorbell*> bells;
    {
        QueueLock lock(*this);
        bells = cancel_bells_;
    }
    for (Doorbell* bell : bells)
        bell->ring();
}

int Graph::traverse(visitproc visit, void* arg) const {
    // A busy graph's references count as coming from outside, which keeps their objects alive.
    if (!unpinned() || forked())
        return 0;
    for (const Ref& object : kept_)
        Py_VISIT(object.get());
    for (const auto& node : nodes_)
        if (int result = node->traverse(visit, arg))
            return result;
    return store.traverse(visit, arg);
}

Graph::Driver::Driver(Graph& graph, Lane* served)
    : served(served), graph_(graph), outer_(std::exchange(innermost_driver, this)) {}

Graph::Driver::~Driver() {
    while (!errands_.empty())
        for (auto& errand : std::exchange(errands_, {}))
            errand();
    innermost_driver = outer_;
}

Graph::Driver* Graph::Driver::of(const Graph& graph) {
    Driver* driver = innermost_driver;
    return driver && &driver->graph_ == &graph ? driver : nullptr;
}

Graph::Call::Call(Graph& graph) : graph_(graph) {
    require_running();
    // Holding first means that a reset either sees this call or is seen by it.
    bool was_idle = graph.hold();
    while (graph.resetting_.load())
        std::this_thread::yield();
    graph.note_origin(*graph.lanes_.front().arena, was_idle);
    driver_.emplace(graph);
}

Graph::Call::~Call() {
    driver_.reset();
    if (graph_.store.needs_sweep())
        graph_.before_idle();
    graph_.release();
}

} // namespace pytbbobs
