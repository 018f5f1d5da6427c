#include "runtime/casters.hpp"
#include "runtime/interrupt.hpp"
#include "scheduler/arena.hpp"

#include <oneapi/tbb/global_control.h>
#include <oneapi/tbb/info.h>
#include <oneapi/tbb/version.h>

namespace pytbbobs {
namespace {

using Constraints = tbb::task_arena::constraints;
using tbb::global_control;

Constraints constraints_of(int numa_id, int core_type, int threads_per_core) {
    Affinity::of_process();
    return Constraints().set_numa_id(numa_id).set_core_type(core_type).set_max_threads_per_core(
        threads_per_core);
}

// Only a thread inside an arena can learn the mask that oneTBB gives it.
std::vector<int> pinned_cpus(int numa_id, int core_type, int threads_per_core) {
    require_running();
    tbb::task_arena probe(constraints_of(numa_id, core_type, threads_per_core));
    return probe.execute([] { return Affinity::of_thread(); }).cpus();
}

void prepare_for_new_arena() {
    require_running();
    Affinity::of_process();
    Watch::delete_retired();
}

bool finalize() {
    require_running();
    Detached detached;
    end_stand_in_threads();
    tbb::task_scheduler_handle handle(tbb::attach{});
    bool finished = tbb::finalize(handle, std::nothrow);
    if (finished)
        set_threads_started(false);
    return finished;
}

Ref isolate(Ref callable) {
    require_running();
    Frame frame(Frame::Kind::isolate, new_region());
    Ref result;
    isolated(frame.region, [&] { result = call(callable.get()); });
    return checked(result.release());
}

// Written against the C API, because pybind11's argument handling would double the cost of a call.
PyObject* execute(PyObject*, PyObject* const* args, Py_ssize_t count) {
    return as_c_function([&] {
        if (count != 4 || !PyTuple_Check(args[2]) || !PyDict_Check(args[3]))
            raise(PyExc_TypeError, "execute(handle, callable, args, kwargs)");
        auto* arena = static_cast<Arena*>(PyCapsule_GetPointer(args[0], nullptr));
        return arena ? arena->execute(args[1], args[2], args[3]) : Ref();
    });
}

PyMethodDef functions[] = {
    {"execute", _PyCFunction_CAST(execute), METH_FASTCALL, nullptr},
    {},
};

void end_phase(Arena& arena, bool fast_leave) {
    if (stopped())
        return;
#if TBB_PREVIEW_PARALLEL_PHASE
    arena.native().end_parallel_phase(fast_leave);
#else
    using Phase = tbb::task_arena::parallel_phase;
    arena.native().end_parallel_phase(fast_leave ? Phase::flags(Phase::end_flag_fast_leave())
                                                 : Phase::flags());
#endif
}

struct Control {
    Control(global_control::parameter parameter, std::size_t value) {
        require_running();
        Affinity::of_process();
        native = new global_control(parameter, value);
    }
    ~Control() {
        if (!stopped())
            delete native;
    }
    global_control* native;
};

void bind_info(py::module_& module) {
    module.def("numa_nodes", [] { return Affinity::of_process(), tbb::info::numa_nodes(); });
    module.def("core_types", [] { return Affinity::of_process(), tbb::info::core_types(); });
    module.def("default_concurrency", [](int numa_id, int core_type, int threads_per_core) {
        return tbb::info::default_concurrency(constraints_of(numa_id, core_type, threads_per_core));
    });
    module.def("process_cpus", [] { return Affinity::of_process().cpus(); });
    module.def("pinned_cpus", pinned_cpus);
    module.def("runtime_version", TBB_runtime_version);
    module.attr("HEADER_VERSION") = TBB_VERSION_STRING;
}

void bind_controls(py::module_& module) {
    py::class_<Control>(module, "Control")
        .def_static("parallelism",
                    [](std::size_t threads) {
                        return std::make_unique<Control>(global_control::max_allowed_parallelism,
                                                         threads);
                    })
        .def_static("stack_size", [](std::size_t bytes) {
            return std::make_unique<Control>(global_control::thread_stack_size, bytes);
        });
    module.def("thread_limit", [] { return require_running(), thread_limit(); });
    module.def("stack_size", [] {
        return require_running(), global_control::active_value(global_control::thread_stack_size);
    });
    module.def("finalize", finalize);
}

} // namespace

void bind_arenas(py::module_& module) {
    bind_info(module);
    bind_controls(module);

    py::class_<Arena, std::shared_ptr<Arena>>(module, "Arena")
        .def(py::init([] { return prepare_for_new_arena(), std::make_shared<Arena>(); }))
        .def(py::init([](int numa_id, int core_type, int threads_per_core, int concurrency,
                         int reserved, int priority, bool fast_leave, bool pinned) {
            using Priority = tbb::task_arena::priority;
            constexpr Priority priorities[] = {Priority::low, Priority::normal, Priority::high};
            prepare_for_new_arena();
            auto constraints = constraints_of(numa_id, core_type, threads_per_core);
            return std::make_shared<Arena>(
                ArenaSettings{constraints.set_max_concurrency(concurrency), reserved,
                              priorities[priority], fast_leave, pinned});
        }))
        .def("publish",
             [](py::object self) {
                 auto& arena = self.cast<Arena&>();
                 arena.watch().weak_arena =
                     checked(PyWeakref_NewRef(self.ptr(), nullptr)).release();
                 return py::capsule(&arena);
             })
        .def_property_readonly("id", [](const Arena& arena) { return arena.watch().id; })
        .def_readonly("concurrency", &Arena::concurrency)
        .def_readonly("reserved_slots", &Arena::reserved_slots)
        .def_readonly("implicit", &Arena::implicit)
        .def("require_spare_slot", &Arena::require_spare_slot)
        .def("start_phase",
             [](Arena& arena) {
                 require_running();
                 set_threads_started(true);
                 arena.native().start_parallel_phase();
             })
        .def("end_phase", end_phase);

    py::class_<Attendance>(module, "Attendance").def(py::init([](std::shared_ptr<Arena> arena) {
        return require_running(), Attendance::for_caller(std::move(arena));
    }));

    PyModule_AddFunctions(module.ptr(), functions);
    module.def("current_arena", current_arena);
    module.def("current_slot", tbb::this_task_arena::current_thread_index);
    module.def("in_task", [] { return Seat::here().enclosing_work() != nullptr; });
    module.def("in_arena_call", [] { return Seat::here().frame != nullptr; });
    module.def("isolate", isolate);
}

} // namespace pytbbobs
