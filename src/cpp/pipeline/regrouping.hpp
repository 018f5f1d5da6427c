// The inputs that join two segments, and change the number of items: batch and flat_map.
#pragma once

#include "pipeline/segment.hpp"

namespace pytbbobs {

SegmentInput& add_batch_input(SegmentOutput& upstream, const BodySettings& settings, Ref not_ready,
                              std::size_t size, bool drops_last);
// The items upstream are Expansions, made by `stage`. A failure in reading one is that stage's.
SegmentInput& add_flat_map_input(SegmentOutput& upstream, const BodySettings& settings,
                                 Ref not_ready, BodyNode& stage);

} // namespace pytbbobs
