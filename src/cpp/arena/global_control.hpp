// oneTBB's process-wide state: its limits, and ending its threads.
#pragma once

#include <oneapi/tbb/global_control.h>

namespace pytbbobs {

// A tbb::global_control that may outlive the library.
class Control {
  public:
    Control(tbb::global_control::parameter parameter, std::size_t value);
    ~Control();
    Control(const Control&) = delete;

  private:
    tbb::global_control* native_;
};

int thread_limit();
std::size_t stack_size();

// Ends oneTBB's threads and ours. False if the scheduler is still in use.
bool finalize();

} // namespace pytbbobs
