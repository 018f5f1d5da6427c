// The nodes that edges connect, and which thread has them to itself.
//
// Threads that share brief bodies only fight over the nodes' locks. So a thread that finds its
// bodies brief claims their component, and renews the claim as it goes. Others then keep away for
// as long as it makes progress. A claim is advice: no message depends on one to be run.
#pragma once

#include "platform/clock.hpp"

#include <atomic>

namespace pytbbobs {

class ReadyQueue;

class alignas(64) Component {
  public:
    // Every node has one of these, and the root stands for all that have been united with it.
    Component& root() {
        Component* found = this;
        while (Component* parent = found->parent_.load(std::memory_order_acquire))
            found = parent;
        return *found;
    }
    // Callers take turns. Removing an edge does not split a component.
    void unite(Component& other) {
        Component *larger = &root(), *smaller = &other.root();
        if (larger == smaller)
            return;
        if (larger->size_ < smaller->size_)
            std::swap(larger, smaller);
        larger->size_ += smaller->size_;
        smaller->parent_ = larger;
    }

    // The rest are for a root.
    std::size_t size() const { return size_.load(relaxed); }

    // `progress` is the time that has gone to brief bodies since the last renewal. Even threads
    // whose bodies are not brief give way to an `exclusive` claim.
    void claim(const void* owner, ReadyQueue& queue, Ticks now, Ticks progress, bool exclusive) {
        owner_.store(owner, relaxed);
        exclusive_.store(exclusive, relaxed);
        renewed_at_.store(now, relaxed);
        progress_.store(progress_.load(relaxed) + progress, relaxed);
        queue_.store(&queue, std::memory_order_release);
    }
    // Returns the queue of the claim that has ended, if there was one.
    ReadyQueue* end_claim() { return queue_.exchange(nullptr); }

    // The claimant's queue. Null if there is no claim, or it has not been renewed lately.
    ReadyQueue* claimed_for(Ticks now) const {
        ReadyQueue* queue = queue_.load();
        return queue && now - renewed_at_.load(relaxed) < 200 * microsecond ? queue : nullptr;
    }
    const void* owner() const { return owner_.load(relaxed); }
    bool is_exclusive() const { return exclusive_.load(relaxed); }
    Ticks progress() const { return progress_.load(relaxed); }

  private:
    static constexpr auto relaxed = std::memory_order_relaxed;

    std::atomic<Component*> parent_{nullptr};
    std::atomic<std::size_t> size_{1};
    std::atomic<ReadyQueue*> queue_{nullptr};
    std::atomic<const void*> owner_{nullptr};
    std::atomic<Ticks> renewed_at_{0}, progress_{0};
    std::atomic<bool> exclusive_{false};
};

} // namespace pytbbobs
