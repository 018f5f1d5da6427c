// Tells ThreadSanitizer of an ordering that an uninstrumented library makes. In other builds these
// do nothing.
#pragma once

#ifdef __SANITIZE_THREAD__
#include <sanitizer/tsan_interface.h>
#else
#define __tsan_acquire(address) static_cast<void>(address)
#define __tsan_release(address) static_cast<void>(address)
#endif

namespace pytbbobs {

// What a thread did before tsan_release happens before what another does after tsan_acquire.
inline void tsan_release(const void* address) { __tsan_release(const_cast<void*>(address)); }
inline void tsan_acquire(const void* address) { __tsan_acquire(const_cast<void*>(address)); }

} // namespace pytbbobs
