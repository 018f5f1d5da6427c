#include "platform/per_thread.hpp"

#include <algorithm>

namespace pytbbobs {
namespace {

std::array<std::atomic<int>, thread_numbers> users{};
std::atomic<unsigned> used{0};

struct Use {
    Use() : count(*std::ranges::min_element(users, {}, [](auto& c) { return c.load(); })) {
        ++count;
    }
    ~Use() { --count; }
    std::atomic<int>& count;
};

} // namespace

[[gnu::noinline]] unsigned assign_thread_number() noexcept {
    static thread_local Use use;
    auto number = static_cast<unsigned>(&use.count - users.data());
    for (unsigned seen = used; seen <= number && !used.compare_exchange_weak(seen, number + 1);) {
    }
    return number;
}

unsigned thread_numbers_used() noexcept { return used.load(); }

} // namespace pytbbobs
