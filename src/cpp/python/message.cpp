#include "runtime/message.hpp"

#include <mutex>

namespace pytbbobs {
namespace {

thread_local const Store* being_swept = nullptr;

Ref unbox(const Box& box) {
    if (box.value)
        return box.value.to_python();
    if (Py_EnterRecursiveCall(" while building a joined message"))
        return {};
    auto size = static_cast<Py_ssize_t>(box.parts.size());
    Ref tuple = Ref::steal(shielded([&] { return PyTuple_New(size); }));
    for (Py_ssize_t index = 0; tuple && index < size; ++index) {
        if (Ref part = unbox(*box.parts[static_cast<std::size_t>(index)].operator->()))
            PyTuple_SET_ITEM(tuple.get(), index, part.release());
        else
            tuple = {};
    }
    Py_LeaveRecursiveCall();
    return tuple;
}

} // namespace

Ref Item::to_python() const noexcept {
    switch (kind_) {
    case Kind::integer:
        return Ref::steal(PyLong_FromLongLong(value_.integer));
    case Kind::real:
        return Ref::steal(PyFloat_FromDouble(value_.real));
    case Kind::shared:
        return unbox(*value_.box);
    case Kind::object:
    case Kind::failure:
        return Ref::borrow(value_.object);
    default:
        return Ref::borrow(Py_None);
    }
}

bool Item::materialize() noexcept {
    if (holds_object())
        return true;
    Ref object = to_python();
    if (!object)
        return false;
    clear();
    kind_ = Kind::object;
    value_.object = object.release();
    return true;
}

Message Store::share(Item item) {
    if (item.kind() == Item::Kind::shared) {
        item.leak();
        return Message(item.box());
    }
    auto* box = new Box;
    box->store = this;
    box->value = std::move(item);
    if (box->value.holds_object()) {
        std::lock_guard lock(mutex_);
        box->next = std::exchange(with_objects_, box);
        if (box->next)
            box->next->previous = box;
    }
    return Message(box);
}

Message Store::tuple(std::vector<Message> parts) {
    Message message = share(Item());
    message->parts = std::move(parts);
    return message;
}

void Store::release(Box* box) noexcept {
    if (!box->value.holds_object() && box->parts.empty()) {
        delete box;
        return;
    }
    Box* head = released_.load(std::memory_order_relaxed);
    do
        box->next_released = head;
    while (!released_.compare_exchange_weak(head, box));
    if (!head)
        request_sweep_();
}

void Store::sweep() noexcept {
    while (Box* box = needs_sweep() ? released_.exchange(nullptr) : nullptr) {
        while (box) {
            if (box->value.holds_object()) {
                std::lock_guard lock(mutex_);
                (box->previous ? box->previous->next : with_objects_) = box->next;
                if (box->next)
                    box->next->previous = box->previous;
            }
            if (box->view)
                shielded([&] { PyBuffer_Release(box->view.get()); });
            box->value.clear();
            // Only now, because the line above can run any Python code.
            being_swept = this;
            delete std::exchange(box, box->next_released);
            being_swept = nullptr;
        }
    }
}

bool Store::is_being_swept_here() const { return being_swept == this; }

int Store::traverse(visitproc visit, void* arg) const {
    for (Box* box = with_objects_; box; box = box->next) {
        Py_VISIT(box->value.object());
        if (box->view)
            Py_VISIT(box->view->obj);
    }
    return 0;
}

} // namespace pytbbobs
