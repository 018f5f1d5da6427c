// TaskArena.execute: one Python call inside an arena, on the caller's thread if there is a slot.
#pragma once

#include "arena/arena.hpp"

namespace pytbbobs {

Ref execute(Arena& arena, PyObject* callable, PyObject* args, PyObject* kwargs);

} // namespace pytbbobs
