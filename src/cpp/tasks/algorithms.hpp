// parallel_for, parallel_reduce and parallel_scan.
#pragma once

#include "tasks/loop_body.hpp"

namespace pytbbobs {

enum class Algorithm { for_, reduce, deterministic_reduce, scan };

// If the loop runs to its end, its total is appended to the list `results`.
std::unique_ptr<Loop> make_loop(Algorithm algorithm, LoopSettings settings, LoopFunctions functions,
                                Ref results);

} // namespace pytbbobs
