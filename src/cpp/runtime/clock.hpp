// A clock cheap enough to read after every body.
#pragma once

#include <chrono>
#include <cstdint>

#if defined(__x86_64__)
#include <x86intrin.h>
#endif

namespace pytbbobs {

using Ticks = std::int64_t;
using Clock = std::chrono::steady_clock;

inline Ticks ticks() noexcept {
#if defined(__x86_64__)
    return static_cast<Ticks>(__rdtsc());
#else
    return Clock::now().time_since_epoch().count();
#endif
}

// Measured over the life of the process, so it sharpens with time.
double seconds_per_tick() noexcept;

// Rough; for thresholds only.
extern const Ticks microsecond;

// The time `seconds` from now, held below the clock's overflow.
Clock::time_point after(double seconds) noexcept;

} // namespace pytbbobs
