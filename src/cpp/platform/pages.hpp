// Which NUMA node holds a page of memory: asking, choosing, and moving it.
// Nodes have the OS's numbers. A call that the kernel refuses throws std::system_error.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <vector>

namespace pytbbobs {

// Both ends are on page boundaries.
struct PageRange {
    std::uintptr_t start, stop;
};

// For each node the pages on it. A negative key is an errno, for pages that got one instead.
using PageCounts = std::map<int, std::size_t>;

// The nodes that have memory, and that the thread's cpuset allows.
std::vector<int> allowed_memory_nodes();

// Chooses the nodes for pages that are touched later; several take turns. If a single one is full,
// `strict` forbids using another. With `migrate`, pages that are on none of them move if they can.
void set_page_policy(PageRange range, const std::vector<int>& nodes, bool strict, bool migrate);

// Moves every `stripes`th stripe of the address space to `node`, starting from number `first`.
PageCounts move_stripes(PageRange range, int node, std::size_t stripe_bytes, std::size_t stripes,
                        std::size_t first);

PageCounts locate_pages(PageRange range);

// How many are in memory. This needs no NUMA in the kernel.
std::size_t resident_pages(PageRange range);

} // namespace pytbbobs
