// Where one thread is: the arenas that it has entered, and the calls that it is inside.
#pragma once

#include "runtime/affinity.hpp"
#include "runtime/object.hpp"

#include <oneapi/tbb/spin_mutex.h>

#include <cstdint>
#include <memory>
#include <vector>

namespace pytbbobs {

class Watch;
class Work;
struct Subscription;

// An isolated region, by the tag that oneTBB knows it by.
using Region = std::intptr_t;
constexpr Region no_region = 0;

// An observer's entry that has not had its exit.
struct Visit {
    std::shared_ptr<Subscription> subscription;
    PyObject* owner = nullptr; // keeps a Python observer alive for its exit hook
    bool failed = false;       // the hook raised, so it may have left the thread pinned
    bool interrupted = false;
};

// One slot that the thread holds.
struct Stay {
    Watch* watch = nullptr;
    Stay* outer = nullptr;
    bool is_worker = false;
    bool in_hooks = false;
    std::uint64_t epoch = 0;
    std::uint64_t last_subscription = 0;
    std::vector<Visit> visits;

    bool mask_saved = false;
    bool restore_on_leaving = false;
    bool restore_early = false;
    Affinity mask; // from before the first hook
};

// How many arenas deep the thread is, for a thread that wants to change this one's mask.
struct Nesting {
    tbb::spin_mutex mutex;
    int depth = 0;
};

struct Frame;

class Seat {
  public:
    static Seat& here();
    ~Seat();

    Stay& push_stay(Watch& watch, bool is_worker);
    void pop_stay();

    Region region() const;
    bool is_in(const Watch& watch) const { return stay && stay->watch == &watch; }
    bool in_hook() const;
    bool in_hooks_of(const Watch& watch) const;
    // These two count the blocked threads for which this one is running an execute() as well.
    int slots_held(const Watch& watch) const;
    int tasks_open(const Work& work) const;
    Work* enclosing_work() const;

    Stay* stay = nullptr;
    Frame* frame = nullptr;
    std::uint64_t tasks_run = 0;
    const std::shared_ptr<Nesting> nesting = std::make_shared<Nesting>();

  private:
    Stay* unused_ = nullptr;
};

struct Frame {
    enum class Kind { execute, isolate, task, wait, hook };

    Frame(Kind kind, Region region, Work* work = nullptr)
        : kind(kind), region(region), work(work), seat(Seat::here()), outer(seat.frame) {
        seat.frame = this;
    }
    ~Frame() { seat.frame = outer; }
    Frame(const Frame&) = delete;

    const Kind kind;
    const Region region;
    Work* const work;
    Seat& seat;
    Frame* const outer;

    Visit* visit = nullptr; // of a hook
    // Of an execute() that oneTBB handed to this thread.
    const Frame* caller_frame = nullptr;
    const Stay* caller_stay = nullptr;
};

inline Region Seat::region() const { return frame ? frame->region : no_region; }

} // namespace pytbbobs
