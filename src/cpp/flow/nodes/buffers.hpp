// oneTBB's buffering nodes: buffer, queue, priority queue and sequencer.
#pragma once

#include "flow/graph.hpp"

namespace pytbbobs {

// A sequencer's memory grows with the distance to the number that it is waiting for.
constexpr std::uint64_t sequence_window = 1 << 24;

Node& add_buffer(Graph& graph);
Node& add_queue(Graph& graph);
Node& add_priority_queue(Graph& graph);
Node& add_sequencer(Graph& graph);
// The number that a sequencer will send next.
std::uint64_t next_in_sequence(const Node& sequencer);

} // namespace pytbbobs
