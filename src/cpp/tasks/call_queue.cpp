#include "tasks/call_queue.hpp"

#include "python/recursion.hpp"
#include "trace/recorder.hpp"

#include <algorithm>

namespace pytbbobs {
namespace {

// After this long a task ends, so that oneTBB can recall its worker.
Ticks longest_task() { return 1000 * microsecond; }

thread_local std::weak_ptr<CallQueue> latest;

const ThreadContext* thread_if_in(const Arena& arena) {
    const ThreadContext& thread = ThreadContext::here();
    return thread.is_in(arena.observer()) ? &thread : nullptr;
}

IsolationTag isolation_of(const ThreadContext* thread) {
    return thread ? thread->isolation() : no_isolation;
}

} // namespace

void CallSite::fail(Work& work, PyObject* callable) const {
    ExtraFrames extra;
    ThreadContext::here().calls.record_failure();
    Ref exception = take_exception();
    keep_if_interrupt(exception);
    if (!stopped() && !call(on_failure.get(), exception.get())) {
        work.cancel();
        report(take_exception(), callable);
    }
}

PythonCall::PythonCall(PyObject* callable, PyObject* args, PyObject* kwargs)
    : callable_(Ref::borrow(callable)) {
    Py_ssize_t count = PyTuple_GET_SIZE(args);
    if (count > std::ssize(arguments_) || (kwargs && PyDict_GET_SIZE(kwargs) > 0)) {
        args_ = Ref::borrow(args);
        kwargs_ = Ref::borrow(kwargs);
        return;
    }
    for (Py_ssize_t index = 0; index < count; ++index)
        arguments_[static_cast<std::size_t>(index)] = Ref::borrow(PyTuple_GET_ITEM(args, index));
}

Ref PythonCall::invoke() const {
    if (args_)
        return apply(callable_.get(), args_.get(), kwargs_.get());
    PyObject* arguments[] = {arguments_[0].get(), arguments_[1].get(), arguments_[2].get()};
    auto count = static_cast<std::size_t>(std::ranges::find(arguments, nullptr) - arguments);
    return Ref::steal(stop_unwinding(
        [&] { return PyObject_Vectorcall(callable_.get(), arguments, count, nullptr); }));
}

void PythonCall::run(Work& work, const CallSite& site, ContextScope& scope) const {
    if (work.cancelled())
        return;
    ThreadContext& thread = ThreadContext::here();
    trace::Call call(thread.calls, work.label, thread.slot->observer->id, ticks());
    if (!scope.enter(site.variables.get()) || !invoke())
        site.fail(work, callable_.get());
    if (trace::active())
        call.finish(ticks(), thread.slot->index);
}

CallQueue::CallQueue(Work& work, Arena& arena, CallSite site)
    : work_(work), arena_(arena), owner_(thread_if_in(arena)), isolation_(isolation_of(owner_)),
      mapping_(mapping_of(site.variables.get())), site_(std::move(site)) {}

auto CallQueue::task() {
    // It is still counted as pending while it waits for the GIL, so that few threads queue for it.
    return [queue = shared_from_this()](LazyAttach& python) {
        if (attach(python))
            queue->run_calls();
    };
}

void CallQueue::start(Work& work, Arena& arena, CallSite site, PythonCall call, bool enqueued) {
    // It holds no object once its last task has left, but a task may be skipped at exit.
    std::shared_ptr<CallQueue> queue(new CallQueue(work, arena, std::move(site)),
                                     [](CallQueue* finished) {
                                         if (!stopped())
                                             delete finished;
                                     });
    queue->calls_.push_back(std::move(call));
    queue->size_ = queue->pending_tasks_ = 1;
    if (enqueued)
        return enqueue(work, arena, queue->task());
    latest = queue;
    spawn(work, arena, queue->task());
}

bool CallQueue::try_append(Work& work, Arena& arena, const Ref& variables, PythonCall& call) {
    auto queue = latest.lock();
    const ThreadContext* thread = thread_if_in(arena);
    if (!queue || &queue->work_ != &work || &queue->arena_ != &arena || queue->owner_ != thread ||
        queue->isolation_ != isolation_of(thread) || queue->mapping_ != mapping_of(variables.get()))
        return false;
    {
        std::lock_guard lock(queue->mutex_);
        if (queue->pending_tasks_ + queue->running_tasks_ == 0)
            return false;
        queue->calls_.push_back(std::move(call));
        queue->size_.store(queue->calls_.size(), std::memory_order_relaxed);
        if (queue->pending_tasks_ > 0)
            return true;
        ++queue->pending_tasks_;
        work.hold(); // before the running task can leave, and make the work idle
    }
    spawn(work, arena, queue->task());
    work.release();
    return true;
}

// A starting task leaves two behind it, so that threads join in a tree.
PythonCall CallQueue::take(bool starting) {
    std::unique_lock lock(mutex_);
    pending_tasks_ -= starting;
    running_tasks_ += starting;
    if (calls_.empty())
        return {};
    bool takes_latest = owner_ == &ThreadContext::here();
    PythonCall call = std::move(takes_latest ? calls_.back() : calls_.front());
    takes_latest ? calls_.pop_back() : calls_.pop_front();
    size_.store(calls_.size(), std::memory_order_relaxed);
    std::size_t wanted = std::min<std::size_t>(calls_.size(), arena_.concurrency);
    std::size_t added = starting && wanted > pending_tasks_ ? wanted - pending_tasks_ : 0;
    pending_tasks_ += added = std::min<std::size_t>(added, 2);
    lock.unlock();
    while (added--)
        spawn(work_, arena_, task());
    return call;
}

void CallQueue::run_calls() {
    ThreadContext& thread = ThreadContext::here();
    const Parker* parker = Parker::innermost();
    ContextScope scope;
    Ticks ends = ticks() + longest_task();
    for (unsigned count = 0;; ++count) {
        PythonCall call = take(count == 0);
        if (!call)
            break;
        ArenaObserver::sync_observers(thread);
        call.run(work_, site_, scope);
        call = {};
        if (stopped())
            return;
        if ((parker && parker->woken()) || ticks() > ends)
            break;
#ifdef Py_GIL_DISABLED
        // A thread that is starting a stream of calls would pay for a new task each time.
        if (count > 0 && owner_ != &thread)
            spin_until(2 * microsecond, [this] { return size_.load() >= 4; });
#endif
    }
    scope.leave();
    leave();
}

void CallQueue::leave() {
    CallSite site;
    std::lock_guard lock(mutex_);
    if (--running_tasks_ + pending_tasks_ == 0)
        std::swap(site, site_);
}

} // namespace pytbbobs
