// Binds platform/: the pages of a buffer, and their NUMA nodes.
#include "bindings/casters.hpp"
#include "platform/pages.hpp"
#include "python/gil.hpp"

#include <system_error>

namespace pytbbobs {
namespace {

// Keeps an object's memory where it is. A memoryview would also ask for the items' format, which
// NumPy cannot give for dates.
struct ExportedBuffer {
    explicit ExportedBuffer(Ref exporter) {
        if (PyObject_GetBuffer(exporter.get(), &view, PyBUF_STRIDES) != 0)
            throw PythonError{take_exception()};
    }
    ~ExportedBuffer() { release(); }
    ExportedBuffer(const ExportedBuffer&) = delete;
    void release() {
        stop_unwinding([this] { PyBuffer_Release(&view); });
    }

    // The length and the stride of each.
    std::vector<std::pair<Py_ssize_t, Py_ssize_t>> axes() const {
        if (!view.strides) // ctypes leaves them out
            return {{view.len / view.itemsize, view.itemsize}};
        std::vector<std::pair<Py_ssize_t, Py_ssize_t>> axes;
        for (int axis = 0; axis < view.ndim; ++axis)
            axes.emplace_back(view.shape[axis], view.strides[axis]);
        return axes;
    }

    Py_buffer view{};
};

// Calls detached. A refusal becomes an OSError, with the system call's name as its filename.
template <class Call> auto system_call(Call call) {
    try {
        Detached detached;
        return call();
    } catch (const std::system_error& error) {
        std::string text = error.what();
        errno = error.code().value();
        PyErr_SetFromErrnoWithFilename(PyExc_OSError, text.substr(0, text.find(':')).c_str());
        throw PythonError{take_exception()};
    }
}

} // namespace

void bind_platform(py::module_& module) {
    using Address = std::uintptr_t;
    py::class_<ExportedBuffer>(module, "ExportedBuffer")
        .def(py::init<Ref>())
        .def("address", [](ExportedBuffer& self) { return Address(self.view.buf); })
        .def("nbytes", [](ExportedBuffer& self) { return self.view.len; })
        .def("itemsize", [](ExportedBuffer& self) { return self.view.itemsize; })
        .def("axes", &ExportedBuffer::axes)
        .def("release", &ExportedBuffer::release);

    module.def("allowed_memory_nodes", [] { return system_call(allowed_memory_nodes); });
    module.def("set_page_policy",
               [](Address start, Address stop, std::vector<int> nodes, bool strict, bool migrate) {
                   system_call([&] { set_page_policy({start, stop}, nodes, strict, migrate); });
               });
    module.def("move_stripes", [](Address start, Address stop, int node, std::size_t stripe_bytes,
                                  std::size_t stripes, std::size_t first) {
        return system_call(
            [&] { return move_stripes({start, stop}, node, stripe_bytes, stripes, first); });
    });
    module.def("locate_pages", [](Address start, Address stop) {
        return system_call([&] { return locate_pages({start, stop}); });
    });
    module.def("resident_pages", [](Address start, Address stop) {
        return system_call([&] { return resident_pages({start, stop}); });
    });
}

} // namespace pytbbobs
