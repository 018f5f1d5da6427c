// Where one thread is: the arenas that it has entered, and the calls that it is inside.
#pragma once

#include "arena/isolation.hpp"
#include "platform/affinity.hpp"
#include "python/object.hpp"

#include <oneapi/tbb/spin_mutex.h>

#include <cstdint>
#include <memory>
#include <vector>

namespace pytbbobs {

class ArenaObserver;

struct Subscription;
class Work; // only its address is used here

// An observer's entry that has not had its exit.
struct ObserverEntry {
    std::shared_ptr<Subscription> subscription;
    PyObject* owner = nullptr; // keeps a Python observer alive for its exit hook
    bool failed = false;       // the hook raised, so it may have left the thread pinned
    bool interrupted = false;
};

// One slot that the thread holds.
struct OccupiedSlot {
    ArenaObserver* observer = nullptr;
    OccupiedSlot* outer = nullptr;
    bool is_worker = false;
    bool in_hooks = false;
    std::uint64_t epoch = 0;
    std::uint64_t last_subscription = 0;
    std::vector<ObserverEntry> open_entries;

    bool mask_saved = false;
    bool restore_on_leaving = false;
    bool restore_early = false;
    Affinity mask; // from before the first hook
};

// How many arenas deep the thread is, for a thread that wants to change this one's mask.
struct Nesting {
    tbb::spin_mutex mutex; // guards depth
    int depth = 0;
};

struct Frame;

class ThreadContext {
  public:
    static ThreadContext& here();
    ~ThreadContext();

    OccupiedSlot& push_slot(ArenaObserver& observer, bool is_worker);
    void pop_slot();

    IsolationTag isolation() const;
    bool is_in(const ArenaObserver& observer) const { return slot && slot->observer == &observer; }
    // A full arena makes a task of an execute(). That may run on another thread, or on the caller's
    // own from a wait inside some other task that it took up meanwhile. Then this is false.
    bool is_current_at(const Frame* expected) const { return &here() == this && frame == expected; }
    bool in_hook() const;
    bool in_hooks_of(const ArenaObserver& observer) const;
    // These two count the blocked threads for which this one is running an execute() as well.
    int slots_held(const ArenaObserver& observer) const;
    int tasks_open(const Work& work) const;
    Work* enclosing_work() const;

    OccupiedSlot* slot = nullptr;
    Frame* frame = nullptr;
    std::uint64_t tasks_run = 0;
    const std::shared_ptr<Nesting> nesting = std::make_shared<Nesting>();

  private:
    OccupiedSlot* unused_ = nullptr;
};

// One call that the thread is inside, for as long as this lives on its stack.
struct Frame {
    enum class Kind { execute, isolate, task, wait, hook };

    Frame(Kind kind, IsolationTag isolation, Work* work = nullptr)
        : kind(kind), isolation(isolation), work(work), thread(ThreadContext::here()),
          outer(thread.frame) {
        thread.frame = this;
    }
    ~Frame() { thread.frame = outer; }
    Frame(const Frame&) = delete;

    const Kind kind;
    const IsolationTag isolation;
    Work* const work;
    ThreadContext& thread;
    Frame* const outer;

    ObserverEntry* entry = nullptr; // of a hook
    // Of an execute() that oneTBB handed to this thread.
    const Frame* caller_frame = nullptr;
    const OccupiedSlot* caller_slot = nullptr;
};

inline IsolationTag ThreadContext::isolation() const {
    return frame ? frame->isolation : no_isolation;
}

} // namespace pytbbobs
