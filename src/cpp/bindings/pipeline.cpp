// Binds pipeline/: the two ends of a segment.
#include "bindings/casters.hpp"
#include "pipeline/segment.hpp"

namespace pytbbobs {

void bind_pipeline(py::module_& module) {
    GraphOwned<SegmentInput, SourceNode>(module, "SegmentInput")
        .def("read_on_this_thread", &SegmentInput::read_on_this_thread)
        .def("stop", &SegmentInput::stop)
        .def("wake", &SegmentInput::wake)
        .def("is_reading", &SegmentInput::is_reading);

    auto make_iterator = py::custom_type_setup([](PyHeapTypeObject* type) {
        type->ht_type.tp_iter = PyObject_SelfIter;
        type->ht_type.tp_iternext = [](PyObject* self) {
            return as_c_function([self] { return value_of<SegmentOutput>(self)->next(); });
        };
    });
    GraphOwned<SegmentOutput, Node>(module, "SegmentOutput", make_iterator)
        .def("discard", &SegmentOutput::discard)
        .def("resume_when_ready", &SegmentOutput::resume_when_ready)
        .def("poll",
             [](SegmentOutput& output, Ref not_ready, Ref end, Ref callback) {
                 Ref found =
                     output.poll(not_ready, callback.get() == Py_None ? nullptr : callback.get());
                 return found ? found : end;
             })
        .def("add_stage",
             [](SegmentOutput& output, Node& stage) {
                 dynamic_cast<BodyNode&>(stage).segment_output = &output;
             })
        .def("complete", [](SegmentOutput&, Node& stage, std::uint64_t position, Ref value,
                            bool kept, bool failed) {
            Item item = kept ? Item(value, failed ? Item::Kind::failure : Item::Kind::object)
                             : Item::skipped();
            item.position = position;
            SegmentInput::complete(dynamic_cast<BodyNode&>(stage), std::move(item));
        });

    module.def(
        "add_segment_input",
        [](Graph& graph, const BodySettings& settings, std::int64_t tokens, Ref not_ready) {
            return &graph.add<SegmentInput>(settings, tokens, not_ready);
        },
        borrowed);
    module.def(
        "add_segment_output",
        [](SegmentInput& input, bool ordered) {
            return &input.graph.add<SegmentOutput>(input, ordered);
        },
        borrowed);
}

} // namespace pytbbobs
