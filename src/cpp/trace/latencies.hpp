// How long a node's calls took, in four buckets for each doubling.
//
// Calls of under a microsecond are not counted here, so they cost one comparison, and a node that
// has only those has no buckets.
#pragma once

#include "platform/clock.hpp"
#include "trace/counters.hpp"

#include <array>
#include <bit>
#include <vector>

namespace pytbbobs {

class Latencies {
  public:
    ~Latencies() { delete buckets_.load(); }

    // Its callers share a lock.
    void add_locked(Ticks duration) {
        if (duration >= microsecond) [[unlikely]]
            count(static_cast<std::uint64_t>(duration));
    }

    // The middle of each bucket that has calls, and their number.
    std::vector<std::pair<Ticks, std::int64_t>> read() const {
        std::vector<std::pair<Ticks, std::int64_t>> found;
        const Buckets* buckets = buckets_.load(std::memory_order_acquire);
        for (std::size_t index = 0; buckets && index < buckets->size(); ++index)
            if (std::int64_t calls = (*buckets)[index].get())
                found.emplace_back((Ticks(9 + 2 * (index % 4)) << (index / 4)) / 2, calls);
        return found;
    }

  private:
    using Buckets = std::array<Counter, 4 * 44>;

    [[gnu::noinline]] void count(std::uint64_t duration) {
        Buckets* buckets = buckets_.load(std::memory_order_relaxed);
        if (!buckets)
            buckets_.store(buckets = new Buckets, std::memory_order_release);
        auto shift = static_cast<std::size_t>(std::bit_width(duration | 4)) - 3;
        std::size_t index = 4 * shift + (duration >> shift) % 4;
        (*buckets)[std::min(index, buckets->size() - 1)].add_locked(1);
    }

    std::atomic<Buckets*> buckets_{nullptr};
};

} // namespace pytbbobs
