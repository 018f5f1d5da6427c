// Pins threads for as long as they are in an arena, without the GIL.
#pragma once

#include "arena/observer.hpp"

namespace pytbbobs {

class PinningObserver final : public Observer {
  public:
    // A thread gets the mask at its slot's index, modulo their number.
    void set_masks(const std::vector<std::vector<int>>& masks);

    void on_scheduler_entry(bool is_worker) override;
    void on_scheduler_exit(bool is_worker) override;

  private:
    struct Pin {
        pid_t thread_id;
        std::shared_ptr<Nesting> nesting;
        int depth;
        Affinity before;
    };

    void on_disabled() override;
    bool unpins_when_disabled() const override { return true; }

    std::mutex pins_mutex_; // guards masks_ and pins_
    std::vector<Affinity> masks_;
    std::vector<Pin> pins_;
};

} // namespace pytbbobs
