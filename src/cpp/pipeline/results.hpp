// The iterator that a `for` loop gets from a pipeline. It acts as a generator that starts the run,
// yields from its Consumer and ends the run, without resuming a Python frame for each item.
#pragma once

#include "pipeline/consumer.hpp"

namespace pytbbobs::results {

// `unwrap` gives the Consumer that a Python object stands for.
void create_type(Consumer* (*unwrap)(PyObject*));

// The generator yields once: a tuple of the Consumer and its graph. It is resumed after the last
// item, and gets any exception that the Consumer raises.
Ref iterate(Ref generator);

} // namespace pytbbobs::results
