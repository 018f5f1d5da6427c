// oneTBB's buffering nodes: buffer, queue, priority queue and sequencer.
#pragma once

#include "flow/graph.hpp"

namespace pytbbobs {

Node& add_buffer(Graph& graph);
Node& add_queue(Graph& graph);
// These two are KeyedNodes. `check(key, highest)` raises, or makes an int of an unusual key.
Node& add_priority_queue(Graph& graph);
Node& add_sequencer(Graph& graph, Ref check);

} // namespace pytbbobs
