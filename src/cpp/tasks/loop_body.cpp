#include "tasks/loop_body.hpp"

#include <bit>

namespace pytbbobs {
namespace {

using std::int64_t;

std::array<tbb::blocked_range<std::size_t>, 3> dimensions_of(const Range& part) {
    return {part.pages(), part.rows(), part.cols()};
}

class PythonBody final : public LoopBody {
  public:
    explicit PythonBody(LoopFunctions functions) : functions_(std::move(functions)) {}

    void run(const Range& part) const override {
        in_python(functions_.body, [&] {
            Ref indexes = slice(part);
            return indexes && call(functions_.body.get(), indexes.get());
        });
    }

    void accumulate(const Range& part, Value& value, std::optional<bool> is_final) const override {
        in_python(functions_.body, [&] {
            Ref indexes = slice(part), start = indexes ? box(value) : Ref();
            PyObject* body = functions_.body.get();
            if (start)
                value.object = is_final ? call(body, indexes.get(), start.get(),
                                               *is_final ? Py_True : Py_False)
                                        : call(body, indexes.get(), start.get());
            return start && value.object;
        });
    }

    void combine(const Value& left, Value& right) const override {
        in_python(functions_.combine, [&] {
            Ref first = box(left), second = first ? box(right) : Ref();
            if (second)
                right.object = call(functions_.combine.get(), first.get(), second.get());
            return second && right.object;
        });
    }

    Ref box(const Value& value) const override {
        if (value.object)
            return value.object;
        return functions_.copy.get() == Py_None
                   ? functions_.identity
                   : call(functions_.copy.get(), functions_.identity.get());
    }

  private:
    template <class Call> static void in_python(const Ref& function, Call succeeds) {
        LoopTask& task = LoopTask::current();
        task.run([&] {
            if (task.enter_python() && !succeeds())
                task.fail(function.get());
        });
    }

    Ref slice(const Range& part) const {
        auto bounds = dimensions_of(part);
        auto along = [&](std::size_t axis) {
            return PySequence_GetSlice(functions_.range(axis),
                                       static_cast<Py_ssize_t>(bounds[axis].begin()),
                                       static_cast<Py_ssize_t>(bounds[axis].end()));
        };
        if (!functions_.gives_tuples)
            return Ref::steal(along(0));
        Ref tuple = Ref::steal(PyTuple_New(Py_SIZE(functions_.ranges.get())));
        for (std::size_t axis = 0; tuple && axis < functions_.dimensions(); ++axis) {
            PyObject* indexes = along(axis);
            if (!indexes)
                return {};
            PyTuple_SET_ITEM(tuple.get(), static_cast<Py_ssize_t>(axis), indexes);
        }
        return tuple;
    }

    const LoopFunctions functions_;
};

int64_t attribute(PyObject* range, const char* name) {
    return PyLong_AsLongLong(checked(PyObject_GetAttrString(range, name)).get());
}

template <class Number> class NativeBody final : public LoopBody {
  public:
    explicit NativeBody(LoopFunctions functions)
        : functions_(std::move(functions)), body_(*functions_.native_body) {
        for (std::size_t axis = 0; axis < functions_.dimensions(); ++axis)
            axes_[axis] = {attribute(functions_.range(axis), "start"),
                           attribute(functions_.range(axis), "step")};
        if (functions_.identity.get() != Py_None && !unbox(functions_.identity, identity_))
            throw PythonError{take_exception()};
    }

    void run(const Range& part) const override {
        over(part, [this](Error& error, auto... indexes) { body_.call<void>(error, indexes...); });
    }

    void accumulate(const Range& part, Value& value, std::optional<bool> is_final) const override {
        Number total = number_in(value);
        over(part, [&](Error& error, auto... indexes) {
            total = is_final ? body_.call<Number>(error, indexes..., total, int64_t(*is_final))
                             : body_.call<Number>(error, indexes..., total);
        });
        value.bits = std::bit_cast<int64_t>(total);
    }

    void combine(const Value& left, Value& right) const override {
        LoopTask& task = LoopTask::current();
        task.run([&] {
            Number total{};
            if (const NativeFunction* function = functions_.native_combine) {
                Error error;
                total = function->call<Number>(error, number_in(left), number_in(right));
                fail_if(error, *function, task);
            } else if (task.enter_python()) {
                Ref first = box(left), second = first ? box(right) : Ref();
                PyObject* combine = functions_.combine.get();
                Ref result = second ? call(combine, first.get(), second.get()) : Ref();
                if (!result || !unbox(result, total))
                    task.fail(combine);
            }
            right.bits = std::bit_cast<int64_t>(total);
        });
    }

    Ref box(const Value& value) const override {
        if constexpr (std::is_integral_v<Number>)
            return Ref::steal(PyLong_FromLongLong(number_in(value)));
        else
            return Ref::steal(PyFloat_FromDouble(number_in(value)));
    }

  private:
    using Error = NativeFunction::Error;
    struct Axis {
        int64_t start = 0, step = 1;
    };

    static bool unbox(const Ref& object, Number& number) {
        if constexpr (std::is_integral_v<Number>)
            number = stop_unwinding([&] { return PyLong_AsLongLong(object.get()); });
        else
            number = stop_unwinding([&] { return PyFloat_AsDouble(object.get()); });
        return !PyErr_Occurred();
    }

    Number number_in(const Value& value) const {
        return value.bits ? std::bit_cast<Number>(*value.bits) : identity_;
    }

    static void fail_if(const Error& error, const NativeFunction& function, LoopTask& task) {
        if (error && task.enter_python()) {
            function.set_exception_for(error);
            task.fail(nullptr);
        }
    }

    // Calls `visit` with the part's bounds, or with each of its indexes.
    template <class Visit> void over(const Range& part, Visit visit) const {
        LoopTask& task = LoopTask::current();
        task.run([&] {
            Error error;
            auto bounds = dimensions_of(part);
            auto index = [this](std::size_t axis, std::size_t position) {
                return axes_[axis].start + axes_[axis].step * static_cast<int64_t>(position);
            };
            auto begin = [&](std::size_t axis) { return index(axis, bounds[axis].begin()); };
            auto end = [&](std::size_t axis) { return index(axis, bounds[axis].end()); };
            auto each = [&](std::size_t axis, auto inner) {
                const int64_t last = end(axis), step = axes_[axis].step;
                for (int64_t at = begin(axis); at != last && !error && task.may_go_on(); at += step)
                    inner(at);
            };
            std::size_t count = functions_.dimensions();
            if (functions_.takes_bounds && count == 1)
                visit(error, begin(0), end(0));
            else if (functions_.takes_bounds && count == 2)
                visit(error, begin(0), end(0), begin(1), end(1));
            else if (functions_.takes_bounds)
                visit(error, begin(0), end(0), begin(1), end(1), begin(2), end(2));
            else if (count == 1)
                each(0, [&](int64_t i) { visit(error, i); });
            else
                each(0, [&](int64_t i) {
                    each(1, [&](int64_t j) {
                        count == 2 ? visit(error, i, j)
                                   : each(2, [&](int64_t k) { visit(error, i, j, k); });
                    });
                });
            fail_if(error, body_, task);
        });
    }

    const LoopFunctions functions_;
    const NativeFunction& body_;
    std::array<Axis, 3> axes_;
    Number identity_{};
};

} // namespace

Value::~Value() {
    if (!object)
        return;
    if (Attached python; python)
        object = {};
    else
        object.release();
}

std::unique_ptr<LoopBody> LoopBody::create(LoopFunctions functions) {
    if (!functions.native_body)
        return std::make_unique<PythonBody>(std::move(functions));
    if (functions.native_body->returns == NativeFunction::Returns::real)
        return std::make_unique<NativeBody<double>>(std::move(functions));
    return std::make_unique<NativeBody<int64_t>>(std::move(functions));
}

} // namespace pytbbobs
