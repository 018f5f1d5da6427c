// Notices that shared libraries have been loaded, without listing them.
#pragma once

#include <link.h>

#include <cstdint>

namespace pytbbobs {

// How many the process has loaded so far, including those that it has unloaded since.
inline std::uint64_t library_loads() {
    std::uint64_t loads = 0;
    dl_iterate_phdr(
        [](dl_phdr_info* first, std::size_t, void* result) {
            *static_cast<std::uint64_t*>(result) = first->dlpi_adds;
            return 1;
        },
        &loads);
    return loads;
}

} // namespace pytbbobs
