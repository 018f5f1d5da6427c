// Binds trace/: starting the recorder, and taking its events as packed bytes.
#include "bindings/casters.hpp"
#include "trace/recorder.hpp"

namespace pytbbobs {

void bind_trace(py::module_& module) {
    module.def("start_recording", trace::start);
    module.def("stop_recording", [] {
        trace::Recording recording = trace::stop();
        py::list chunks;
        for (const auto& [thread, events] : recording.threads) {
            py::bytes packed(reinterpret_cast<const char*>(events.data()),
                             events.size() * sizeof(trace::Event));
            chunks.append(py::make_tuple(thread, packed));
        }
        return py::make_tuple(chunks, recording.missing, recording.start, recording.end,
                              seconds_per_tick());
    });
}

} // namespace pytbbobs
