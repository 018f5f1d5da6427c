// What the nodes share that stand between a pipeline's stages, and hold items for them.
#pragma once

#include "flow/dispatch/body_node.hpp"

namespace pytbbobs {

// An input that takes Items, which carry their positions, and never a shared Message.
class ItemInput : public Input, public ItemReceiver {
  public:
    using Input::Input;
    ItemReceiver* item_receiver() final { return this; }
    bool offer(const Message&) final { return false; }
};

// For forget_body(). A shared message has to be released inside the graph's call.
inline void discard_into(std::vector<Item>& discarded, Item item) {
    if (item.holds_object())
        discarded.push_back(std::move(item));
}

} // namespace pytbbobs
