// Keeps other libraries from ending oneTBB's workers once those have served us.
//
// Such a worker needs the GIL to end. Before each fork, numba's tbb layer calls tbb::finalize with
// the GIL held, and would wait for ever. While a second handle lives, that call fails at once.
#pragma once

namespace pytbbobs {

void keep_scheduler_handle();

// tbb::finalize, as if the kept handle were not there. Blocks, so the thread is detached.
bool finalize_scheduler();

} // namespace pytbbobs
