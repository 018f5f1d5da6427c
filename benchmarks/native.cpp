// Native bodies, and the benchmark's chain written directly against oneTBB and plain threads.
#include <oneapi/tbb/flow_graph.h>

#include <atomic>
#include <chrono>
#include <cstdint>
#include <deque>
#include <thread>
#include <vector>

namespace {

using Body = std::int64_t (*)(std::int64_t);

// A part for each thread, so that the sum is no bottleneck for any contender.
struct alignas(64) Part {
    std::atomic<std::int64_t> value;
} total[64];
std::atomic<unsigned> threads_seen{0};

int turns = 1000;

template <class Run> double microseconds(Run run) {
    auto start = std::chrono::steady_clock::now();
    run();
    return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start)
        .count();
}

} // namespace

extern "C" {

std::int64_t increment(std::int64_t number) { return number + 1; }

std::int64_t slow_increment(std::int64_t number) {
    std::uint64_t state = 1;
    for (int left = turns; left > 0; --left) {
        state = state * 6364136223846793005u + 1;
        asm volatile("" : "+r"(state));
    }
    return number + 1;
}

void set_duration(double wanted) {
    turns = 100'000;
    double best = 1e9;
    for (int round = 0; round < 20; ++round)
        best = std::min(best, microseconds([] { slow_increment(0); }));
    turns = static_cast<int>(turns * wanted / best);
}

void add_to_total(std::int64_t number) {
    thread_local Part& own = total[threads_seen++ % std::size(total)];
    own.value += number;
}

std::int64_t take_total() {
    std::int64_t sum = 0;
    for (Part& part : total)
        sum += part.value.exchange(0);
    return sum;
}

void run_threads(std::int64_t count, Body body, int threads) {
    std::vector<std::jthread> running;
    for (int first = 0; first < threads; ++first)
        running.emplace_back([=] {
            for (std::int64_t number = first; number < count; number += threads)
                add_to_total(body(body(body(body(number)))));
        });
}

// The first node makes a task of each message, and the others run in it.
void run_chain(std::int64_t count, Body body) {
    using namespace tbb::flow;
    graph g;
    std::int64_t next = 0;
    input_node<std::int64_t> source(g, [&](tbb::flow_control& control) {
        if (next == count)
            control.stop();
        return next++;
    });
    // oneTBB ignores `lightweight` for a body that may throw.
    auto call = [body](std::int64_t number) noexcept { return body(number); };
    function_node<std::int64_t, std::int64_t> first(g, unlimited, call);
    make_edge(source, first);
    std::deque<function_node<std::int64_t, std::int64_t, lightweight>> nodes;
    sender<std::int64_t>* last = &first;
    for (int stage = 1; stage < 4; ++stage) {
        make_edge(*last, nodes.emplace_back(g, unlimited, call));
        last = &nodes.back();
    }
    function_node<std::int64_t, continue_msg, lightweight> sink(g, unlimited,
                                                                [](std::int64_t number) noexcept {
                                                                    add_to_total(number);
                                                                    return continue_msg();
                                                                });
    make_edge(*last, sink);
    source.activate();
    g.wait_for_all();
}

// How long a cache line takes to pass from one CPU to another.
double line_transfer_time() {
    constexpr int transfers = 200'000;
    std::atomic<int> count{0};
    auto answer = [&](int first) {
        for (int turn = first; turn < transfers; turn += 2) {
            for (int spins = 1; count.load() != turn; ++spins)
                if (spins % 10'000 == 0)
                    std::this_thread::yield();
            count.store(turn + 1, std::memory_order_release);
        }
    };
    std::jthread other(answer, 1);
    return microseconds([&] { answer(0); }) / transfers;
}
}
