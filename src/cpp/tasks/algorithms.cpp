#include "tasks/algorithms.hpp"

#include <algorithm>

namespace pytbbobs {
namespace {

// The one Body for oneTBB's parallel_for, so that its templates are compiled once.
class PartLoop : public Loop {
  protected:
    using Loop::Loop;
    RawTask& parallel_for(tbb_private::TaskTree& tree, const Range& range) {
        return tree.parallel_for(range, Body{this});
    }
    virtual void run(const Range& part) = 0;

  private:
    struct Body {
        void operator()(const Range& part) const { loop->run(part); }
        PartLoop* loop;
    };
};

class ForLoop final : public PartLoop {
  public:
    ForLoop(LoopSettings settings, std::unique_ptr<LoopBody> body)
        : PartLoop(std::move(settings)), body_(std::move(body)) {}

  private:
    RawTask& make_root() override { return parallel_for(tree(), range_); }
    void run(const Range& part) override { body_->run(part); }

    const std::unique_ptr<LoopBody> body_;
};

void append(const Ref& results, const Ref& total) {
    if (!total || PyList_Append(results.get(), total.get()) < 0)
        report(take_exception(), nullptr);
}

class ReduceLoop final : public Loop {
  public:
    ReduceLoop(LoopSettings settings, std::unique_ptr<LoopBody> body, Ref results,
               bool deterministic)
        : Loop(std::move(settings)), body_(std::move(body)), results_(std::move(results)),
          deterministic_(deterministic) {}

  private:
    struct Total {
        explicit Total(const LoopBody& body) : body(body) {}
        Total(Total& left, tbb::split) : body(left.body) {}
        void operator()(const Range& part) { body.accumulate(part, value, std::nullopt); }
        void join(Total& right) {
            body.combine(value, right.value);
            swap(value, right.value);
        }

        const LoopBody& body;
        Value value;
    };

    RawTask& make_root() override {
        return deterministic_ ? tree().parallel_deterministic_reduce(range_, total_)
                              : tree().parallel_reduce(range_, total_);
    }
    void deliver() override { append(results_, body_->box(total_.value)); }

    const std::unique_ptr<LoopBody> body_;
    const Ref results_;
    const bool deterministic_;
    Total total_{*body_};
};

// oneTBB's parallel_scan spawns past its partitioner, so this makes the same two passes out of
// parallel_for. In the first, a part whose predecessors are all final is final too, and any other
// is only summed. The second finishes those, each from the total before it.
class ScanLoop final : public PartLoop {
  public:
    ScanLoop(LoopSettings settings, std::unique_ptr<LoopBody> body, Ref results)
        : PartLoop(std::move(settings)), body_(std::move(body)), results_(std::move(results)) {}

  private:
    struct Unfinished {
        explicit Unfinished(const Range& part) : part(part) {}
        Range part;
        Value value; // its own sum, then the total before it, then the total after it
    };

    RawTask& make_root() override {
        if (!is_second_pass_)
            return parallel_for(tree(), range_);
        return parallel_for(second_tree_, {0, unfinished_.size(), 0, 1, 0, 1});
    }

    void run(const Range& part) override {
        if (!is_second_pass_)
            return run_first_pass(part);
        Unfinished& next = *unfinished_[part.pages().begin()];
        body_->accumulate(next.part, next.value, true);
    }

    void run_first_pass(const Range& part) {
        const auto& indexes = part.pages();
        if (indexes.begin() == final_until_.load()) {
            body_->accumulate(part, total_, true);
            final_until_ = indexes.end();
        } else {
            auto summed = std::make_unique<Unfinished>(part);
            if (indexes.end() != range_.pages().end()) // nothing needs the last one's sum
                body_->accumulate(part, summed->value, false);
            std::lock_guard lock(mutex_);
            unfinished_.push_back(std::move(summed));
        }
        if ((unseen_ -= indexes.size()) == 0 && !unfinished_.empty())
            start_second_pass();
    }

    void start_second_pass() {
        std::ranges::sort(unfinished_, {}, [](auto& each) { return each->part.pages().begin(); });
        for (const auto& each : unfinished_) {
            if (each != unfinished_.back())
                body_->combine(total_, each->value);
            swap(total_, each->value);
        }
        is_second_pass_ = true;
        if (LoopTask::current().may_go_on())
            spawn_root();
    }

    void deliver() override {
        append(results_, body_->box(is_second_pass_ ? unfinished_.back()->value : total_));
    }

    const std::unique_ptr<LoopBody> body_;
    const Ref results_;
    Value total_; // of the final parts; it belongs to the task that runs the next
    std::atomic<std::size_t> final_until_{0}, unseen_{range_.pages().size()};
    std::mutex mutex_; // guards unfinished_ in the first pass
    std::vector<std::unique_ptr<Unfinished>> unfinished_;
    bool is_second_pass_ = false;
    tbb_private::TaskTree second_tree_{*this, Partitioner::simple, nullptr};
};

} // namespace

std::unique_ptr<Loop> make_loop(Algorithm algorithm, LoopSettings settings, LoopFunctions functions,
                                Ref results) {
    auto body = LoopBody::create(std::move(functions));
    if (algorithm == Algorithm::for_)
        return std::make_unique<ForLoop>(std::move(settings), std::move(body));
    if (algorithm == Algorithm::scan)
        return std::make_unique<ScanLoop>(std::move(settings), std::move(body), std::move(results));
    return std::make_unique<ReduceLoop>(std::move(settings), std::move(body), std::move(results),
                                        algorithm == Algorithm::deterministic_reduce);
}

} // namespace pytbbobs
