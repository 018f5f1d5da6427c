// oneTBB's join nodes, with the number of ports chosen at run time.
#pragma once

#include "flow/graph.hpp"

namespace pytbbobs {

enum class JoinPolicy { queueing, reserving, key_matching };
constexpr std::size_t max_join_ports = 10;

// With key matching, messages that belong together carry the same `number`.
Node& add_join(Graph& graph, JoinPolicy policy, std::size_t ports);

} // namespace pytbbobs
