// The trampoline that sends an observer's virtual hooks to the methods of a Python object.
#pragma once

#include "arena/observer.hpp"

namespace pytbbobs {

// Calls by weak reference, not PYBIND11_OVERRIDE: that takes the GIL to learn that a hook is not
// overridden, and would attach while the interpreter is exiting.
class PythonObserver final : public Observer {
  public:
    ~PythonObserver() override;
    void set_overrides(Ref self, bool first_entry, bool entry, bool exit);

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
