// oneTBB's join nodes, with the number of ports chosen at run time.
#pragma once

#include "flow/graph.hpp"

namespace pytbbobs {

constexpr std::size_t max_join_ports = 10;

Node& add_join(Graph& graph, bool reserving, std::size_t ports);

} // namespace pytbbobs
