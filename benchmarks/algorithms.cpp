// Native bodies for the algorithms, and the same calls written directly against oneTBB.
#include <oneapi/tbb/blocked_range2d.h>
#include <oneapi/tbb/parallel_for.h>
#include <oneapi/tbb/parallel_reduce.h>
#include <oneapi/tbb/parallel_scan.h>

#include <cstdint>
#include <numeric>
#include <vector>

namespace {

using std::int64_t;
using Part = tbb::blocked_range<int64_t>;
using Join = int64_t (*)(int64_t, int64_t);

constexpr int64_t side = 2048;
std::vector<float> plate(side* side, 1), smoothed(side* side);
std::vector<int64_t> totals(side* side);

int64_t mixed(int64_t index) {
    auto bits = static_cast<std::uint64_t>(index) * 0x9E3779B97F4A7C15u;
    return static_cast<int64_t>((bits ^ bits >> 31) * 0xBF58476D1CE4E5B9u >> 48);
}

} // namespace

extern "C" {

int64_t add(int64_t left, int64_t right) { return left + right; }

int64_t add_index(int64_t index, int64_t total) { return total + mixed(index); }

int64_t add_part(int64_t begin, int64_t end, int64_t total) {
    for (int64_t index = begin; index < end; ++index)
        total += mixed(index);
    return total;
}

int64_t scan_part(int64_t begin, int64_t end, int64_t total, int64_t is_final) {
    if (!is_final)
        return add_part(begin, end, total);
    for (int64_t index = begin; index < end; ++index)
        totals[index] = total += mixed(index);
    return total;
}

void smooth_tile(int64_t top, int64_t bottom, int64_t left, int64_t right) {
    for (int64_t row = top; row < bottom; ++row)
        for (int64_t at = row * side + left; at < row * side + right; ++at)
            smoothed[at] = plate[at - side] + plate[at + side] + plate[at - 1] + plate[at + 1];
}

int64_t take_smoothed() {
    double sum = std::accumulate(smoothed.begin(), smoothed.end(), 0.0);
    std::ranges::fill(smoothed, 0);
    return static_cast<int64_t>(sum);
}

// Like pytbbobs, these call their bodies through pointers.
int64_t run_reduce(int64_t count, int64_t grain, bool deterministic, decltype(add_part)* body,
                   Join join) {
    auto call = [=](const Part& part, int64_t sum) { return body(part.begin(), part.end(), sum); };
    Part all(0, count, grain);
    return deterministic ? tbb::parallel_deterministic_reduce(all, int64_t(), call, join)
                         : tbb::parallel_reduce(all, int64_t(), call, join);
}

int64_t run_reduce_by_index(int64_t count, Join body, Join join) {
    auto call = [=](const Part& part, int64_t sum) {
        for (int64_t index = part.begin(); index < part.end(); ++index)
            sum = body(index, sum);
        return sum;
    };
    return tbb::parallel_reduce(Part(0, count), int64_t(), call, join);
}

int64_t run_scan(int64_t count, decltype(scan_part)* body, Join join) {
    auto call = [=](const Part& part, int64_t sum, bool is_final) {
        return body(part.begin(), part.end(), sum, is_final);
    };
    return tbb::parallel_scan(Part(0, count), int64_t(), call, join);
}

void run_tiles(int64_t rows, int64_t columns, bool with_affinity, decltype(smooth_tile)* body) {
    static tbb::affinity_partitioner affinity;
    tbb::blocked_range2d<int64_t> all(1, side - 1, rows, 1, side - 1, columns);
    auto call = [=](const decltype(all)& tile) {
        body(tile.rows().begin(), tile.rows().end(), tile.cols().begin(), tile.cols().end());
    };
    with_affinity ? tbb::parallel_for(all, call, affinity) : tbb::parallel_for(all, call);
}
}
