// The two waits with which an observer is closed or turned off.
#pragma once

#include "arena/observer.hpp"

namespace pytbbobs {

// Lets the threads inside have their exits, the caller first; false if some did not in time.
bool await_exits(Observer& observer, std::optional<double> timeout);
// Waits for running hooks, unless the caller is in one: two could wait for each other.
void await_hooks(Observer& observer);

} // namespace pytbbobs
