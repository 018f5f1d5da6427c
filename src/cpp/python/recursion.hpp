// Python's recursion limit, for code that must work however deep its caller is.
#pragma once

#include "python/object.hpp"

namespace pytbbobs {

// Enough for a wait to end, or for a failure to be recorded.
constexpr int spare_frames = 30;

inline int& frames_left() {
#if PY_VERSION_HEX >= 0x030C0000
    return PyThreadState_Get()->py_recursion_remaining;
#else
    return PyThreadState_Get()->recursion_remaining;
#endif
}

// For a call that starts what its caller will have to finish.
inline void require_spare_frames() {
    if (frames_left() < spare_frames)
        raise(PyExc_RecursionError, "maximum recursion depth exceeded while starting a task");
}

// Raises the limit on this thread, for as long as this lives.
class ExtraFrames {
  public:
    ExtraFrames() { left_ += spare_frames; }
    ~ExtraFrames() { left_ -= spare_frames; }
    ExtraFrames(const ExtraFrames&) = delete;

  private:
    int& left_ = frames_left();
};

} // namespace pytbbobs
