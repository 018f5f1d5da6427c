#include "flow/nodes/python_body.hpp"

#include "flow/dispatch/body_runner.hpp"

namespace pytbbobs {

inline Ref CallNode::call_body(const Item& item) const {
    if (style_ == Style::no_argument)
        return call(body_.get());
    if (style_ != Style::asynchronous)
        return call(body_.get(), item.object());
    Ref position = Ref::steal(PyLong_FromUnsignedLongLong(item.position));
    return position ? call(body_.get(), item.object(), position.get()) : Ref();
}

[[gnu::noinline]] static void refuse_coroutine(Ref coroutine) {
    Ref::steal(
        stop_unwinding([&] { return PyObject_CallMethod(coroutine.get(), "close", nullptr); }));
    coroutine = {};
    PyErr_SetString(PyExc_TypeError,
                    "the stage returned a coroutine, which nothing would await: pass the "
                    "`async def` function itself, or a functools.partial of it");
}

[[gnu::flatten]] BodyNode::Outcome CallNode::run(Item& item, BodyRunner& runner) {
    Ref result = make_object(item) && runner.enter(variables) ? call_body(item) : Ref();
    if (segment_output && result && PyCoro_CheckExact(result.get()))
        refuse_coroutine(std::move(result));
    int keep = result && style_ == Style::filter
                   ? stop_unwinding([&] { return PyObject_IsTrue(result.get()); })
                   : 0;
    std::uint64_t position = item.position;
    if (!result || keep < 0)
        fail(item);
    else if (style_ == Style::map || style_ == Style::no_argument)
        item = Item(std::move(result));
    else if (style_ != Style::filter)
        item.clear();
    else if (!keep)
        item = Item::skipped();
    item.position = position;
    return Outcome::done;
}

bool ContinueNode::offer(const Message&) {
    NodeLock lock(*this, Graph::Deferral::runner_of(graph));
    if (++signals_ >= edge_count() + extra_signals_) {
        signals_ = 0;
        accept(Item(std::int64_t{0}));
    }
    return true;
}

BodyNode::Outcome InputNode::deliver(Item& item) {
    Message message = graph.store.share(std::move(item));
    std::lock_guard lock(mutex_);
    if (output.send(message))
        return Outcome::done;
    held_ = std::move(message);
    counters.queued.set(1);
    counters.max_queued.set(1);
    return Outcome::pause;
}

void InputNode::read_next() {
    held_ = {};
    counters.queued.set(0);
    resume(Graph::Deferral::runner_of(graph));
}

void InputNode::offer_again() {
    std::lock_guard lock(mutex_);
    if (held_ && !reserved_ && output.send(held_))
        read_next();
}

bool InputNode::try_get(Message& message) {
    std::lock_guard lock(mutex_);
    if (!held_ || reserved_)
        return false;
    message = held_;
    read_next();
    return true;
}

bool InputNode::try_reserve(Message& message) {
    std::lock_guard lock(mutex_);
    if (!held_ || std::exchange(reserved_, true))
        return false;
    message = held_;
    return true;
}

void InputNode::end_reservation(bool consumed) {
    std::lock_guard lock(mutex_);
    reserved_ = false;
    if (consumed)
        read_next();
    else
        graph.when_unlocked([this] { offer_again(); });
}

void InputNode::reset(std::vector<Item>& discarded) {
    SourceNode::reset(discarded);
    held_ = {};
    reserved_ = false;
}

} // namespace pytbbobs
