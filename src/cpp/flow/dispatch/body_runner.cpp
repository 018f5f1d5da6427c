#include "flow/dispatch/body_runner.hpp"

namespace pytbbobs {

[[gnu::noinline]] bool BodyRunner::attach_now() {
    bool attached = pytbbobs::attach(*python_);
    restart_clock(); // waiting for the GIL is not the body's time
    return attached;
}

} // namespace pytbbobs
