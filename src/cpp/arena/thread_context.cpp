#include "arena/thread_context.hpp"

#include <pthread.h>

namespace pytbbobs {
namespace {

thread_local ThreadContext* own_context = nullptr;

// oneTBB leaves a thread's last arena from a key destructor of its own, which runs after those of
// thread_local objects and perhaps after this one. Setting the key again asks for another turn.
pthread_key_t context_key() {
    static const pthread_key_t key = [] {
        pthread_key_t created;
        pthread_key_create(&created, [](void* thread) {
            if (own_context->slot)
                pthread_setspecific(context_key(), thread);
            else
                delete std::exchange(own_context, nullptr);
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

int count_slots(const OccupiedSlot* slot, const ArenaObserver& observer) {
    int total = 0;
    for (; slot; slot = slot->outer)
        total += slot->observer == &observer;
    return total;
}

} // namespace

ThreadContext& ThreadContext::here() {
    if (!own_context) {
        own_context = new ThreadContext;
        pthread_setspecific(context_key(), own_context);
    }
    return *own_context;
}

ThreadContext::~ThreadContext() {
    while (unused_)
        delete std::exchange(unused_, unused_->outer);
}

OccupiedSlot& ThreadContext::push_slot(ArenaObserver& observer, bool is_worker) {
    OccupiedSlot* fresh = unused_ ? std::exchange(unused_, unused_->outer) : new OccupiedSlot;
    fresh->observer = &observer;
    fresh->outer = slot;
    fresh->is_worker = is_worker;
    fresh->epoch = fresh->last_subscription = 0;
    fresh->in_hooks = fresh->mask_saved = fresh->restore_on_leaving = fresh->restore_early = false;
    return *(slot = fresh);
}

void ThreadContext::pop_slot() {
    OccupiedSlot* left = std::exchange(slot, slot->outer);
    left->outer = std::exchange(unused_, left);
}

bool ThreadContext::in_hook() const {
    return sum_over(frame, [](const Frame& open) { return open.kind == Frame::Kind::hook; }) > 0;
}

bool ThreadContext::in_hooks_of(const ArenaObserver& observer) const {
    for (const OccupiedSlot* held = slot; held; held = held->outer)
        if (held->observer == &observer && held->in_hooks)
            return true;
    return false;
}

int ThreadContext::slots_held(const ArenaObserver& observer) const {
    return count_slots(slot, observer) + sum_over(frame, [&](const Frame& open) {
               return count_slots(open.caller_slot, observer);
           });
}

int ThreadContext::tasks_open(const Work& work) const {
    return sum_over(frame, [&](const Frame& open) { return open.work == &work; });
}

Work* ThreadContext::enclosing_work() const {
    for (const Frame* open = frame; open;
         open = open->caller_frame ? open->caller_frame : open->outer)
        if (open->work)
            return open->work;
    return nullptr;
}

} // namespace pytbbobs
