// Sends an observer's virtual hooks to a Python subclass.
#pragma once

#include "scheduler/observer.hpp"

namespace pytbbobs {

// Calls by weak reference, not PYBIND11_OVERRIDE: that takes the GIL to learn that a hook is not
// overridden, and would bypass the exit gate.
class PythonObserver : public Observer {
  public:
    ~PythonObserver() override;
    void set_overrides(PyObject* self, bool first_entry, bool entry, bool exit);

    void on_first_entry(bool is_worker) override;
    void on_scheduler_entry(bool is_worker) override;
    void on_scheduler_exit(bool is_worker) override;

  private:
    enum Hook { first_entry, entry, exit };
    void call_hook(Hook hook, bool is_worker) noexcept;

    PyObject* weak_self_ = nullptr;
    std::atomic<bool> wants_entry_{false};
    std::atomic<bool> wants_exit_{false};
};

} // namespace pytbbobs
