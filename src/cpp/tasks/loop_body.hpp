// The user's functions in a parallel algorithm, which are Python's or native.
#pragma once

#include "tasks/loop.hpp"
#include "tasks/native_function.hpp"

namespace pytbbobs {

// A running total: an object, or a native body's number. A new one stands for the identity.
// It may be swapped or dropped on a thread that is not attached.
struct Value {
    Value() = default;
    Value(const Value&) = delete;
    ~Value();
    friend void swap(Value& first, Value& second) {
        std::swap(first.object, second.object);
        std::swap(first.bits, second.bits);
    }

    Ref object;
    std::optional<std::int64_t> bits;
};

// What Python says of the functions. It has checked that they suit each other.
struct LoopFunctions {
    Ref ranges; // a tuple, with one for each dimension
    bool gives_tuples;
    Ref body, combine;                                  // they keep native functions alive too
    const NativeFunction *native_body, *native_combine; // null for Python's
    bool takes_bounds;                                  // and not each index
    Ref identity;
    Ref copy; // of the identity, for each total that starts from it; or None

    std::size_t dimensions() const { return static_cast<std::size_t>(Py_SIZE(ranges.get())); }
    PyObject* range(std::size_t axis) const { return PyTuple_GET_ITEM(ranges.get(), axis); }
};

// All but box() are called in a LoopTask, and do nothing once the loop has been cancelled.
class LoopBody {
  public:
    static std::unique_ptr<LoopBody> create(LoopFunctions functions);
    virtual ~LoopBody() = default;

    virtual void run(const Range& part) const = 0;
    // `is_final` is for a scan.
    virtual void accumulate(const Range& part, Value& value,
                            std::optional<bool> is_final) const = 0;
    // Replaces `right`.
    virtual void combine(const Value& left, Value& right) const = 0;
    // Attached. Null, with the error indicator set, if that fails.
    virtual Ref box(const Value& value) const = 0;
};

} // namespace pytbbobs
