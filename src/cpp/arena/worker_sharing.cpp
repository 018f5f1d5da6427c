#include "arena/worker_sharing.hpp"

#include "arena/arena.hpp"

#include <algorithm>
#include <future>
#include <set>

namespace pytbbobs {
namespace {

Ticks time_between_looks() { return 5'000 * microsecond; }
Ticks longest_visit() { return 40'000 * microsecond; }
constexpr std::size_t most_placeholders = 16;

// The arenas that had unstarted tasks at the last look, or have had one since.
struct List {
    std::mutex mutex; // guards `arenas`
    std::set<WorkerSharing*> arenas;
    std::atomic<Ticks> next_look{0};
};
// Never destroyed: threads left behind at exit still use it.
List& list = *new List;

// oneTBB gives a thread that calls execute() a reserved slot if one is free, and a visitor there
// would shut out a caller. These threads hold those slots for the moment that it takes to enter.
class Placeholders {
  public:
    ~Placeholders() { leave(); }

    bool add(Arena& arena) {
        if (threads_.size() == most_placeholders)
            return false;
        auto inside = std::make_shared<std::promise<bool>>();
        auto thread = start_counted_thread(1 << 20, [this, &arena, inside] {
            ThreadContext::here().unseen_below_slot = arena.slots;
            if (!arena.try_execute(no_isolation, [&] { inside->set_value(true), done_.wait(); }))
                inside->set_value(false);
            on_counted_thread_end();
        });
        if (thread)
            threads_.push_back(*thread);
        return thread && inside->get_future().get();
    }

    void leave() {
        if (!std::exchange(has_left_, true))
            may_leave_.set_value();
        for (pthread_t thread : std::exchange(threads_, {}))
            pthread_join(thread, nullptr);
    }

  private:
    std::promise<void> may_leave_;
    const std::shared_future<void> done_ = may_leave_.get_future();
    std::vector<pthread_t> threads_;
    bool has_left_ = false;
};

} // namespace

WorkerSharing::~WorkerSharing() {
    if (forked())
        return;
    std::lock_guard lock(list.mutex);
    list.arenas.erase(this);
}

void WorkerSharing::add_to_list() noexcept {
    std::lock_guard lock(list.mutex);
    list.arenas.insert(this);
    listed_ = true;
}

bool WorkerSharing::wants_worker() const {
    return unstarted_.sum() > 0 && !arena_.weak_from_this().expired() &&
           (has_enqueued_ ? arena_.slots > arena_.reserved_slots : arena_.has_workers());
}

bool WorkerSharing::is_thread_wanted() {
    std::lock_guard lock(list.mutex);
    return unstarted_.sum() > 0 || std::ranges::any_of(list.arenas, &WorkerSharing::wants_worker);
}

bool WorkerSharing::is_neglected(Ticks now) {
    const ArenaObserver& observer = arena_.observer();
    unsigned entries = observer.worker_entries();
    bool served = std::exchange(worker_entries_seen_, entries) != entries ||
                  observer.workers_inside() > 0 || visit_due_;
    if (served || without_worker_since_ == 0)
        without_worker_since_ = now;
    return without_worker_since_ != now;
}

void WorkerSharing::look_for_neglected() noexcept {
    Ticks now = ticks();
    if (now < list.next_look.load(std::memory_order_relaxed))
        return;
    // An arena's destructor takes the lock, so these are let go of after it.
    std::vector<std::shared_ptr<Arena>> wanting;
    std::unique_lock lock(list.mutex, std::try_to_lock);
    if (!lock || now < list.next_look)
        return;
    list.next_look = now + time_between_looks();
    std::erase_if(list.arenas, [&](WorkerSharing* each) {
        each->listed_ = false; // first, so that a new task is seen here or lists the arena again
        bool has_tasks = each->listed_ = each->unstarted_.sum() > 0;
        if (!has_tasks)
            each->has_enqueued_ = false;
        if (auto arena = has_tasks ? each->arena_.weak_from_this().lock() : nullptr)
            wanting.push_back(std::move(arena));
        else
            each->without_worker_since_ = 0;
        return !has_tasks;
    });
    auto highest = tbb::task_arena::priority::low;
    for (const auto& arena : wanting)
        if (arena->sharing.wants_worker())
            highest = std::max(highest, arena->priority);
    for (const auto& arena : wanting) {
        WorkerSharing& each = arena->sharing;
        if (arena->priority == highest && each.wants_worker() && each.is_neglected(now))
            each.recall_worker(std::min(2 * (now - each.without_worker_since_), longest_visit()));
    }
}

// oneTBB keeps as many workers awake as arenas ask for. An arena with no task left asks for none,
// although a worker may be blocked in its last one, and this arena's request then wakes nobody. So
// a private arena asks for as many more as are inside others.
void WorkerSharing::make_up_for_blocked_workers() {
    int inside = shared_workers_inside(), here = arena_.observer().workers_inside();
    if (arena_.dedicated() || inside <= here || here >= arena_.slots - arena_.reserved_slots ||
        inside >= thread_limit() - 1 || has_asked_for_more_.exchange(true))
        return;
    tbb::task_arena asking(inside - here, 0, tbb::task_arena::priority::low);
    asking.initialize();
    tbb_private::enqueue_task(asking, [](auto destroy) { destroy(); });
}

void WorkerSharing::recall_worker(Ticks duration) {
    visit_due_ = true;
    tbb::task_arena recalling(1, 0, tbb::task_arena::priority::high);
    recalling.initialize();
    tbb_private::enqueue_task(recalling, [weak = arena_.weak_from_this(), duration](auto destroy) {
        if (auto arena = stopped() ? nullptr : weak.lock()) {
            arena->sharing.visit(duration);
            arena->sharing.visit_due_ = false;
        }
        if (!forked())
            destroy();
    });
}

void WorkerSharing::visit(Ticks duration) {
    ThreadContext& thread = ThreadContext::here();
    Placeholders placeholders;
    bool served = false;
    auto serve = [&] {
        if (!(served = thread.slot->is_worker))
            return;
        placeholders.leave();
        Parker parker(true); // oneTBB's own tasks do not say when they are the last
        WaitList::Entry entry(visitor_, parker);
        visit_ends_ = ticks() + duration;
        while (!stopped() && !is_visit_over())
            parker.run_tasks();
    };
    do
        thread.unseen_below_slot = arena_.reserved_slots;
    while (wants_worker() && arena_.observer().workers_inside() == 0 &&
           arena_.try_execute(no_isolation, serve) && !served && placeholders.add(arena_));
    thread.unseen_below_slot.reset();
}

} // namespace pytbbobs
