#include "trace/recorder.hpp"

#include "python/gil.hpp"

#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>

namespace pytbbobs::trace {

std::atomic<std::uint64_t> active_session{0};

namespace {

// Owned by its thread and by the session, whichever lets go last.
struct Chunk {
    Chunk(std::uint64_t session, std::int64_t size)
        : session(session), events(static_cast<std::size_t>(size)) {}
    void release() {
        if (owners.fetch_sub(1) == 1)
            delete this;
    }

    const std::uint64_t session;
    const long thread = syscall(SYS_gettid);
    std::vector<Event> events;
    std::atomic<std::size_t> used{0};
    std::atomic<int> owners{2};
    Chunk* next = nullptr;
};

std::atomic<Chunk*> chunks{nullptr};
std::atomic<std::int64_t> events_left{0};
std::atomic<std::int64_t> missing{0};
std::uint64_t last_session = 0;
Ticks started_at = 0;

thread_local Chunk* own_chunk = nullptr;
struct ChunkOwner {
    bool armed = false;
    ~ChunkOwner() {
        if (own_chunk)
            std::exchange(own_chunk, nullptr)->release();
    }
};
thread_local ChunkOwner chunk_owner;

// Chunks start small, so that many quiet threads do not use up the capacity.
Chunk* claim_chunk(std::uint64_t session) {
    bool continuing = own_chunk && own_chunk->session == session;
    std::int64_t wanted =
        continuing ? std::min<std::int64_t>(2 * std::ssize(own_chunk->events), 2048) : 8;
    std::int64_t left =
        events_left.load(std::memory_order_relaxed) > 0 ? events_left.fetch_sub(wanted) : 0;
    if (left <= 0)
        return nullptr;
    auto* chunk = new Chunk(session, std::min(wanted, left));
    chunk->next = chunks.load();
    while (!chunks.compare_exchange_weak(chunk->next, chunk)) {
    }
    chunk_owner.armed = true;
    if (own_chunk)
        own_chunk->release();
    return own_chunk = chunk;
}

} // namespace

[[gnu::noinline]] void record(Event event) noexcept {
    std::uint64_t session = active_session.load(std::memory_order_acquire);
    if (session == 0)
        return;
    Chunk* chunk = own_chunk;
    if (!chunk || chunk->session != session || chunk->used == chunk->events.size())
        chunk = claim_chunk(session);
    if (!chunk) {
        missing.fetch_add(1, std::memory_order_relaxed);
        return;
    }

    event.cpu = sched_getcpu();
    std::size_t used = chunk->used.load(std::memory_order_relaxed);
    chunk->events[used] = event;
    chunk->used.store(used + 1, std::memory_order_release);
}

std::uint32_t new_id() noexcept {
    static std::atomic<std::uint32_t> last{0};
    std::uint32_t id = ++last;
    return id ? id : ++last;
}

void start(std::int64_t capacity) {
    events_left = capacity;
    missing = 0;
    started_at = ticks();
#ifndef Py_GIL_DISABLED
    gil_wait_listener = [](Ticks from, Ticks until) {
        record({.start = from, .end = until, .kind = Kind::gil_wait});
    };
#endif
    active_session = ++last_session;
}

Recording stop() {
    active_session = 0;
    gil_wait_listener = nullptr;
    Recording recording{{}, missing.load(), started_at, ticks()};
    for (Chunk* chunk = chunks.exchange(nullptr); chunk;) {
        if (chunk->session == last_session) {
            Event* first = chunk->events.data();
            recording.threads.push_back({chunk->thread, {first, first + chunk->used.load()}});
        }
        std::exchange(chunk, chunk->next)->release();
    }
    std::reverse(recording.threads.begin(), recording.threads.end());
    return recording;
}

} // namespace pytbbobs::trace
