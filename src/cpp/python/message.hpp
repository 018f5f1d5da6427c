// Messages in two forms. An Item has one owner and moves between the queues of body nodes.
// A Message is shared: oneTBB copies and destroys it under its locks, without the GIL.
#pragma once

#include "runtime/object.hpp"

#include <oneapi/tbb/spin_mutex.h>

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

namespace pytbbobs {

struct Box;
class Store;

class Message {
  public:
    Message() = default;
    Message(const Message& other) noexcept;
    Message(Message&& other) noexcept : box_(std::exchange(other.box_, nullptr)) {}
    Message& operator=(Message other) noexcept {
        std::swap(box_, other.box_);
        return *this;
    }
    ~Message();

    Box* operator->() const { return box_; }
    explicit operator bool() const { return box_ != nullptr; }

  private:
    friend class Item;
    friend class Store;
    explicit Message(Box* box) : box_(box) {}
    Box* box_ = nullptr;
};

class Item {
  public:
    // In a pipeline, a hole stands in for a discarded item and a failure for one that raised.
    enum class Kind : std::uint8_t { empty, hole, integer, real, shared, object, failure };

    Item() = default;
    explicit Item(Ref object, Kind kind = Kind::object) : kind_(kind) {
        value_.object = object.release();
    }
    explicit Item(std::int64_t integer) : kind_(Kind::integer) { value_.integer = integer; }
    explicit Item(double real) : kind_(Kind::real) { value_.real = real; }
    explicit Item(Message message) : kind_(Kind::shared) {
        value_.box = std::exchange(message.box_, nullptr);
    }
    static Item hole() {
        Item item;
        item.kind_ = Kind::hole;
        return item;
    }

    Item(Item&& other) noexcept
        : position(other.position), kind_(std::exchange(other.kind_, Kind::empty)),
          value_(other.value_) {}
    Item& operator=(Item&& other) noexcept {
        clear();
        position = other.position;
        kind_ = std::exchange(other.kind_, Kind::empty);
        value_ = other.value_;
        return *this;
    }
    ~Item() { clear(); }

    // Needs an attached thread if the item holds an object.
    void clear() noexcept {
        Kind kind = std::exchange(kind_, Kind::empty);
        if (kind >= Kind::object)
            Ref::steal(value_.object);
        else if (kind == Kind::shared)
            Message{value_.box};
    }
    // Forgets the value without releasing it, for when Python can no longer be entered.
    void leak() noexcept { kind_ = Kind::empty; }

    Kind kind() const { return kind_; }
    explicit operator bool() const { return kind_ != Kind::empty; }
    bool holds_object() const { return kind_ >= Kind::object; }
    PyObject* object() const { return value_.object; }
    std::int64_t integer() const { return value_.integer; }
    double real() const { return value_.real; }
    Box* box() const { return value_.box; }

    // Null, with the error indicator set, on failure.
    Ref to_python() const noexcept;
    // Makes this item hold its value as an object.
    bool materialize() noexcept;

    std::uint64_t position = 0; // in a pipeline's order

  private:
    friend class Store;
    Kind kind_ = Kind::empty;
    union {
        PyObject* object;
        std::int64_t integer;
        double real;
        Box* box;
    } value_{};
};

struct Box {
    std::atomic<std::uint32_t> owners{1};
    Store* store;
    Box* previous = nullptr;
    Box* next = nullptr;
    Box* next_released = nullptr;

    Item value;                 // empty for a tuple made without the GIL
    std::vector<Message> parts; // that tuple's elements
    std::unique_ptr<Py_buffer> view;

    // Keys, computed before the message reaches its node.
    std::uint64_t number = 0;
    std::string rank;
};

// One graph's boxes. It shows their objects to the garbage collector, and holds each released
// box until a thread that is attached, and under no lock, sweeps it.
class Store {
  public:
    explicit Store(std::function<void()> request_sweep) : request_sweep_(request_sweep) {}
    ~Store() { sweep(); }

    Message share(Item item);
    Message tuple(std::vector<Message> parts);

    bool needs_sweep() const { return released_.load(std::memory_order_relaxed) != nullptr; }
    void sweep() noexcept;
    bool is_being_swept_here() const;
    int traverse(visitproc visit, void* arg) const;

  private:
    friend class Message;
    void release(Box* box) noexcept;

    std::function<void()> request_sweep_;
    tbb::spin_mutex mutex_;
    Box* with_objects_ = nullptr;
    std::atomic<Box*> released_{nullptr};
};

inline Message::Message(const Message& other) noexcept : box_(other.box_) {
    if (box_)
        box_->owners.fetch_add(1, std::memory_order_relaxed);
}

inline Message::~Message() {
    if (box_ && box_->owners.fetch_sub(1, std::memory_order_acq_rel) == 1)
        box_->store->release(box_);
}

} // namespace pytbbobs
