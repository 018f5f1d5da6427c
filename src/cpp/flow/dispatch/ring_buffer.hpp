// A growing queue of items with cheap access by index. Its owner does the locking.
#pragma once

#include "python/message.hpp"

namespace pytbbobs {

class RingBuffer {
  public:
    bool empty() const { return size_ == 0; }
    std::size_t size() const { return size_; }
    Item& operator[](std::size_t index) { return items_[(head_ + index) & (capacity_ - 1)]; }
    const Item& operator[](std::size_t index) const {
        return const_cast<RingBuffer&>(*this)[index];
    }

    // Extends the queue with empty items as far as `index`.
    void put(std::size_t index, Item&& item) {
        while (index >= capacity_)
            resize(capacity_ ? 2 * capacity_ : 2);
        (*this)[index] = std::move(item);
        size_ = std::max(size_, index + 1);
    }
    void push(Item&& item) { put(size_, std::move(item)); }

    Item pop() {
        Item item = std::move((*this)[0]);
        head_ = (head_ + 1) & (capacity_ - 1);
        if (--size_ == 0 && capacity_ > largest_kept)
            resize(2);
        return item;
    }

    void move_into(std::vector<Item>& discarded) {
        while (!empty())
            discarded.push_back(pop());
    }

  private:
    static constexpr std::size_t largest_kept = 4096;

    void resize(std::size_t capacity) {
        auto items = std::make_unique<Item[]>(capacity);
        for (std::size_t index = 0; index < size_; ++index)
            items[index] = std::move((*this)[index]);
        items_ = std::move(items);
        capacity_ = capacity;
        head_ = 0;
    }

    std::unique_ptr<Item[]> items_;
    std::size_t capacity_ = 0, head_ = 0, size_ = 0;
};

} // namespace pytbbobs
