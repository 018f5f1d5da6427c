// A thread's floating-point mode: rounding, flushing of denormals, and which exceptions trap.
#pragma once

#include <cfenv>
#include <cstdint>

namespace pytbbobs {

// <cfenv> has nothing that reads the whole mode without the exception flags, or quickly.
struct FloatingPointMode {
#ifdef __x86_64__
    static FloatingPointMode current() noexcept {
        std::uint16_t x87;
        asm volatile("fnstcw %0" : "=m"(x87));
        return {(__builtin_ia32_stmxcsr() & ~flags) << 16 | x87};
    }
    void apply() const noexcept {
        auto x87 = static_cast<std::uint16_t>(bits);
        asm volatile("fldcw %0" : : "m"(x87));
        __builtin_ia32_ldmxcsr((__builtin_ia32_stmxcsr() & flags) | bits >> 16);
    }
    static constexpr std::uint32_t flags = 0x3f;
#elif defined(__aarch64__)
    static FloatingPointMode current() noexcept {
        std::uint64_t fpcr;
        asm volatile("mrs %0, fpcr" : "=r"(fpcr));
        return {static_cast<std::uint32_t>(fpcr)};
    }
    void apply() const noexcept { asm volatile("msr fpcr, %0" : : "r"(std::uint64_t{bits})); }
#else
    static FloatingPointMode current() noexcept {
        return {static_cast<std::uint32_t>(std::fegetround())};
    }
    void apply() const noexcept { std::fesetround(static_cast<int>(bits)); }
#endif

    // Returns the mode that it replaces.
    FloatingPointMode exchange() const noexcept {
        FloatingPointMode before = current();
        if (before != *this)
            apply();
        return before;
    }
    bool operator==(const FloatingPointMode&) const = default;

    std::uint32_t bits = 0;
};

} // namespace pytbbobs
