#include "scheduler/seat.hpp"

#include <pthread.h>

namespace pytbbobs {
namespace {

thread_local Seat* own_seat = nullptr;

// oneTBB leaves a thread's last arena from a key destructor of its own, which runs after those of
// thread_local objects and perhaps after this one. Setting the key again asks for another turn.
pthread_key_t seat_key() {
    static const pthread_key_t key = [] {
        pthread_key_t created;
        pthread_key_create(&created, [](void* seat) {
            if (own_seat->stay)
                pthread_setspecific(seat_key(), seat);
            else
                delete std::exchange(own_seat, nullptr);
        });
        return created;
    }();
    return key;
}

template <class Weigh> int sum_over(const Frame* frame, Weigh weigh) {
    int total = 0;
    for (; frame; frame = frame->outer)
        total += weigh(*frame) + sum_over(frame->caller_frame, weigh);
    return total;
}

int count_stays(const Stay* stay, const Watch& watch) {
    int total = 0;
    for (; stay; stay = stay->outer)
        total += stay->watch == &watch;
    return total;
}

} // namespace

Seat& Seat::here() {
    if (!own_seat) {
        own_seat = new Seat;
        pthread_setspecific(seat_key(), own_seat);
    }
    return *own_seat;
}

Seat::~Seat() {
    while (unused_)
        delete std::exchange(unused_, unused_->outer);
}

Stay& Seat::push_stay(Watch& watch, bool is_worker) {
    Stay* fresh = unused_ ? std::exchange(unused_, unused_->outer) : new Stay;
    fresh->watch = &watch;
    fresh->outer = stay;
    fresh->is_worker = is_worker;
    fresh->epoch = fresh->last_subscription = 0;
    fresh->in_hooks = fresh->mask_saved = fresh->restore_on_leaving = fresh->restore_early = false;
    return *(stay = fresh);
}

void Seat::pop_stay() {
    Stay* left = std::exchange(stay, stay->outer);
    left->outer = std::exchange(unused_, left);
}

bool Seat::in_hook() const {
    return sum_over(frame, [](const Frame& open) { return open.kind == Frame::Kind::hook; }) > 0;
}

bool Seat::in_hooks_of(const Watch& watch) const {
    for (const Stay* held = stay; held; held = held->outer)
        if (held->watch == &watch && held->in_hooks)
            return true;
    return false;
}

int Seat::slots_held(const Watch& watch) const {
    return count_stays(stay, watch) +
           sum_over(frame, [&](const Frame& open) { return count_stays(open.caller_stay, watch); });
}

int Seat::tasks_open(const Work& work) const {
    return sum_over(frame, [&](const Frame& open) { return open.work == &work; });
}

Work* Seat::enclosing_work() const {
    for (const Frame* open = frame; open;
         open = open->caller_frame ? open->caller_frame : open->outer)
        if (open->work)
            return open->work;
    return nullptr;
}

} // namespace pytbbobs
