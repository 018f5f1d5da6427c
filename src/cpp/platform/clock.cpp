#include "platform/clock.hpp"

#include <algorithm>

namespace pytbbobs {
namespace {

struct Reading {
    Clock::time_point time;
    Ticks count;
};

// Keeps the tightest of a few tries, in case the thread is preempted between the two clocks.
Reading read_both() {
    Reading best{};
    Ticks tightest = INT64_MAX;
    for (int attempt = 0; attempt < 4; ++attempt) {
        Ticks before = ticks();
        Reading reading{Clock::now(), ticks()};
        if (reading.count - before < tightest) {
            tightest = reading.count - before;
            best = reading;
        }
    }
    return best;
}

const Reading origin = read_both();

} // namespace

double seconds_per_tick() noexcept {
    Reading now = read_both();
    while (now.time - origin.time < std::chrono::microseconds(50))
        now = read_both();
    return std::chrono::duration<double>(now.time - origin.time).count() /
           static_cast<double>(now.count - origin.count);
}

const Ticks microsecond = static_cast<Ticks>(1e-6 / seconds_per_tick());

Clock::time_point after(double seconds) noexcept {
    constexpr double thirty_years = 1e9;
    std::chrono::duration<double> span(std::min(seconds, thirty_years));
    return Clock::now() + std::chrono::duration_cast<Clock::duration>(span);
}

} // namespace pytbbobs
