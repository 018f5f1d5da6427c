// Bodies that are C functions, and run without the GIL.
#pragma once

#include "flow/dispatch/body_node.hpp"

namespace pytbbobs {

// Python has checked the signature against the function's own.
struct NativeFunction {
    enum class Takes { integer, real, buffer, bounds };
    enum class Returns { integer, real, nothing };

    std::uintptr_t address;
    Takes takes;
    Returns returns;
    // For a buffer: the struct module's codes that fit, and their size. No code means any bytes.
    std::string formats;
    std::size_t item_size;
    bool writes;

    // Set for a function in numba's own calling convention, which can fail. It takes the address of
    // numba's record of the exception, and raises that.
    PyObject* raise_error;

    struct Result {
        Item value; // empty if the function returns nothing
        bool failed = false;
        void* error = nullptr;
    };
    template <class... Arguments> Result call(Arguments... arguments) const;
    // Attached.
    void set_exception_for(const Result& result) const;
    // For parallel_for: `count` indexes from `first`, `step` apart. Releases the GIL.
    void run_indexes(std::int64_t first, std::int64_t step, std::int64_t count) const;
};

class NativeNode final : public QueueingNode {
  public:
    NativeNode(Graph& graph, const BodySettings& settings, NativeFunction function, bool filters)
        : QueueingNode(graph, settings, false), function_(std::move(function)), filters_(filters) {}
    Outcome run(Item& item, BodyRunner& runner) override;

  private:
    bool fits(const Item& item) const;
    bool fits(const Py_buffer& view) const;
    // Attached. False, with the error indicator set, if the message is of the wrong type.
    bool convert(Item& item);
    bool convert_buffer(Item& item);

    const NativeFunction function_;
    const bool filters_;
};

} // namespace pytbbobs
