// A value for each thread, so that threads which write often do not share a cache line.
#pragma once

#include <array>
#include <atomic>

namespace pytbbobs {

constexpr unsigned thread_numbers = 256;

// The lowest number that no other live thread had at the first call. Past 256 threads, some share.
unsigned assign_thread_number() noexcept;
// One more than the highest that has been given out.
unsigned thread_numbers_used() noexcept;

inline unsigned thread_number() noexcept {
    static thread_local unsigned number = thread_numbers;
    if (number == thread_numbers) [[unlikely]]
        number = assign_thread_number();
    return number;
}

// Values are made on first use. Two threads may get the same one, so it must be thread-safe.
template <class Value> class PerThread {
  public:
    PerThread() = default;
    PerThread(const PerThread&) = delete;
    ~PerThread() {
        for (unsigned number = 0; number < thread_numbers_used(); ++number)
            delete values_[number].load();
    }

    template <class... Arguments> Value& local(Arguments&... arguments) {
        auto& entry = values_[thread_number()];
        Padded* value = entry.load(std::memory_order_acquire);
        return (value ? value : make(entry, arguments...))->value;
    }

    template <class Visit> void for_each(Visit visit) const {
        for (unsigned number = 0; number < thread_numbers_used(); ++number)
            if (Padded* value = values_[number].load())
                visit(value->value);
    }

  private:
    struct alignas(64) Padded {
        Value value;
    };
    template <class... Arguments>
    [[gnu::noinline]] static Padded* make(std::atomic<Padded*>& entry, Arguments&... arguments) {
        Padded *made = new Padded{Value(arguments...)}, *other = nullptr;
        if (entry.compare_exchange_strong(other, made))
            return made;
        delete made;
        return other;
    }

    std::array<std::atomic<Padded*>, thread_numbers> values_{};
};

// A count that is cheap to change and slow to read.
class ShardedCount {
  public:
    void add(long step) noexcept { parts_.local().fetch_add(step); }
    long sum() const noexcept {
        long total = 0;
        parts_.for_each([&](const std::atomic<long>& part) { total += part.load(); });
        return total;
    }

  private:
    PerThread<std::atomic<long>> parts_;
};

} // namespace pytbbobs
