// A C function that serves as a body, and how to call it without the GIL.
#pragma once

#include "python/object.hpp"

#include <cstdint>
#include <optional>

namespace pytbbobs {

// Python has checked the signature against the function's own.
struct NativeFunction {
    enum class Takes { integer, real, buffer, several };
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

    // That address, if a call has failed.
    using Error = std::optional<void*>;

    // `Result` is the function's own, or void to ignore that.
    template <class Result, class... Arguments>
    Result call(Error& error, Arguments... arguments) const {
        // A ctypes callback re-enters Python, so it can be unwound at exit like any Python body.
        return stop_unwinding([&] {
            if (!raise_error)
                return reinterpret_cast<Result (*)(Arguments...)>(address)(arguments...);
            constexpr int returned_none = -2;
            std::conditional_t<std::is_void_v<Result>, std::int64_t, Result> result{};
            void* record = nullptr;
            auto function = reinterpret_cast<int (*)(void*, void**, Arguments...)>(address);
            int status = function(&result, &record, arguments...);
            if (status != 0 && status != returned_none)
                error = record;
            return static_cast<Result>(result);
        });
    }

    // Attached.
    void set_exception_for(const Error& error) const {
        if (Ref record = PyErr_Occurred() ? Ref() : Ref::steal(PyLong_FromVoidPtr(*error)))
            pytbbobs::call(raise_error, record.get());
    }
};

} // namespace pytbbobs
