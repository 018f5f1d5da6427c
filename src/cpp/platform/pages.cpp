#include "platform/pages.hpp"

#include <linux/mempolicy.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <system_error>

namespace pytbbobs {
namespace {

const auto page_bytes = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));

constexpr std::size_t most_nodes = 1024; // the most that Linux can be built for
constexpr std::size_t word_bits = 8 * sizeof(unsigned long);
using NodeMask = std::array<unsigned long, most_nodes / word_bits>;
constexpr unsigned long max_node = most_nodes + 1; // the kernel takes one off

void check(long result, const char* call) {
    if (result < 0)
        throw std::system_error(errno, std::generic_category(), call);
}

// With no `nodes`, move_pages only asks.
PageCounts call_move_pages(const std::vector<std::uintptr_t>& pages, const int* nodes) {
    // After a page that will not move, the kernel gives up and leaves these as they are.
    std::vector<int> statuses(pages.size(), -EBUSY);
    check(syscall(SYS_move_pages, 0, pages.size(), pages.data(), nodes, statuses.data(),
                  MPOL_MF_MOVE),
          "move_pages");
    PageCounts counts;
    for (int status : statuses)
        ++counts[status];
    return counts;
}

std::vector<std::uintptr_t> pages_in(PageRange range) {
    std::vector<std::uintptr_t> pages;
    for (auto page = range.start; page < range.stop; page += page_bytes)
        pages.push_back(page);
    return pages;
}

} // namespace

std::vector<int> allowed_memory_nodes() {
    NodeMask mask{};
    check(syscall(SYS_get_mempolicy, nullptr, mask.data(), max_node, nullptr,
                  static_cast<unsigned long>(MPOL_F_MEMS_ALLOWED)),
          "get_mempolicy");
    std::vector<int> nodes;
    for (std::size_t node = 0; node < most_nodes; ++node)
        if (mask[node / word_bits] >> node % word_bits & 1)
            nodes.push_back(static_cast<int>(node));
    return nodes;
}

void set_page_policy(PageRange range, const std::vector<int>& nodes, bool strict, bool migrate) {
    NodeMask mask{};
    for (std::size_t node : nodes)
        mask[node / word_bits] |= 1ul << node % word_bits;
    unsigned long mode = nodes.size() > 1 ? MPOL_INTERLEAVE : strict ? MPOL_BIND : MPOL_PREFERRED;
    check(syscall(SYS_mbind, range.start, range.stop - range.start, mode, mask.data(), max_node,
                  migrate ? MPOL_MF_MOVE : 0),
          "mbind");
}

PageCounts move_stripes(PageRange range, int node, std::size_t stripe_bytes, std::size_t stripes,
                        std::size_t first) {
    auto pages = pages_in(range);
    std::erase_if(pages, [&](auto page) { return page / stripe_bytes % stripes != first; });
    return call_move_pages(pages, std::vector(pages.size(), node).data());
}

PageCounts locate_pages(PageRange range) { return call_move_pages(pages_in(range), nullptr); }

std::size_t resident_pages(PageRange range) {
    std::vector<unsigned char> flags((range.stop - range.start) / page_bytes);
    check(mincore(reinterpret_cast<void*>(range.start), range.stop - range.start, flags.data()),
          "mincore");
    return static_cast<std::size_t>(
        std::ranges::count_if(flags, [](int flag) { return flag & 1; }));
}

} // namespace pytbbobs
