// Native bodies, and the benchmark's chain written directly against oneTBB.
#include <oneapi/tbb/flow_graph.h>

#include <atomic>
#include <cstdint>
#include <deque>

namespace {
std::atomic<std::int64_t> total{0};
}

extern "C" {

std::int64_t increment(std::int64_t number) { return number + 1; }

std::int64_t slow_increment(std::int64_t number) {
    volatile std::uint64_t state = 1;
    for (int turn = 0; turn < 80'000; ++turn)
        state = state * 6364136223846793005u + 1;
    return number + 1;
}

void add_to_total(std::int64_t number) { total += number; }
std::int64_t take_total() { return total.exchange(0); }

void run_chain(std::int64_t count, std::int64_t (*body)(std::int64_t)) {
    using namespace tbb::flow;
    graph g;
    std::int64_t next = 0;
    input_node<std::int64_t> source(g, [&](tbb::flow_control& control) {
        if (next == count)
            control.stop();
        return next++;
    });
    std::deque<function_node<std::int64_t, std::int64_t>> nodes;
    sender<std::int64_t>* last = &source;
    for (int stage = 0; stage < 4; ++stage) {
        make_edge(*last, nodes.emplace_back(g, unlimited, body));
        last = &nodes.back();
    }
    function_node<std::int64_t> sink(g, unlimited, [](std::int64_t number) {
        add_to_total(number);
        return continue_msg();
    });
    make_edge(*last, sink);
    source.activate();
    g.wait_for_all();
}
}
