// Hands out the lowest free number of a range. Its user supplies the lock.
#pragma once

#include <algorithm>
#include <vector>

namespace pytbbobs {

class SlotIndexes {
  public:
    SlotIndexes(int first = 0, int end = 0) : next_(first), end_(end) {}
    bool empty() const { return freed_.empty() && next_ == end_; }
    int take() {
        if (freed_.empty())
            return next_++;
        auto lowest = std::ranges::min_element(freed_);
        int index = *lowest;
        freed_.erase(lowest);
        return index;
    }
    void put(int index) { freed_.push_back(index); }

  private:
    int next_, end_;
    std::vector<int> freed_;
};

} // namespace pytbbobs
