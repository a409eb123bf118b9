#include "python/shim/call.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <pybind11/stl.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include "hooks/call.h"
#include "hooks/jitter.h"
#include "hooks/tensors.h"
#include "python/shim/shim.h"

namespace gradaudit {

namespace py = pybind11;

namespace {

std::shared_ptr<Signature> find_signature(const std::string& name, const std::string& overload) {
  const auto op = c10::Dispatcher::singleton().findSchema({name, overload});
  return op ? std::make_shared<Signature>(*op) : nullptr;
}

// A mode is not told of arguments that have their defaults.
Call make_call(std::shared_ptr<Signature> op, const py::tuple& args, const py::dict& kwargs) {
  std::vector<c10::IValue> values;
  values.reserve(op->schema.arguments().size());
  for (const c10::Argument& argument : op->schema.arguments()) {
    const char* name = argument.name().c_str();
    if (values.size() < args.size()) {
      values.push_back(to_value(args[values.size()]));
    } else if (!kwargs.empty() && kwargs.contains(name)) {
      values.push_back(to_value(kwargs[name]));
    } else {
      values.push_back(argument.default_value().value_or(c10::IValue()));
    }
  }
  return {std::move(op), std::move(values)};
}

std::vector<at::Tensor> tensors_of(std::vector<Operand> operands) {
  std::vector<at::Tensor> tensors;
  tensors.reserve(operands.size());
  for (Operand& operand : operands) tensors.push_back(std::move(operand.tensor));
  return tensors;
}

}  // namespace

c10::IValue to_value(py::handle object) {
  PyObject* raw = object.ptr();
  if (PyBool_Check(raw)) return raw == Py_True;
  if (PyFloat_Check(raw)) return PyFloat_AS_DOUBLE(raw);
  if (PyLong_Check(raw)) {
    int overflow = 0;
    const std::int64_t whole = PyLong_AsLongLongAndOverflow(raw, &overflow);
    return overflow == 0 ? c10::IValue(whole) : c10::IValue(std::string(py::str(object)));
  }
  if (PyList_Check(raw)) {
    c10::impl::GenericList items(c10::AnyType::get());
    for (const py::handle item : object) items.push_back(to_value(item));
    return items;
  }
  if (PyTuple_Check(raw)) {
    std::vector<c10::IValue> items;
    for (const py::handle item : object) items.push_back(to_value(item));
    return c10::ivalue::Tuple::create(std::move(items));
  }
  if (object.is_none()) return {};
  if (THPVariable_Check(raw)) return THPVariable_Unpack(raw);
  if (PyUnicode_Check(raw) || THPDtype_Check(raw)) return std::string(py::str(object));
  if (PyComplex_Check(raw)) {
    return c10::complex(PyComplex_RealAsDouble(raw), PyComplex_ImagAsDouble(raw));
  }
  return {};
}

void bind_call(py::module_& module) {
  py::class_<Signature, std::shared_ptr<Signature>>(module, "Signature")
      .def_static("find", find_signature)
      .def_static("of_higher_order", &Signature::of_higher_order)
      .def_readonly("namespace", &Signature::space)
      .def_readonly("is_view", &Signature::is_view)
      .def_readonly("is_random", &Signature::is_random);

  using Tensors = std::vector<at::Tensor>;
  py::class_<Call>(module, "Call")
      .def(py::init(&make_call))
      .def_property_readonly("namespace", [](const Call& call) { return call.op().space; })
      .def_property_readonly("name", [](const Call& call) { return call.op().name; })
      .def_property_readonly("is_allocation", &Call::is_allocation)
      .def_property_readonly("is_constant", [](const Call& call) { return call.op().is_constant; })
      .def_property_readonly("writes", [](const Call& call) { return !call.writes().empty(); })
      .def("tensors", &Call::tensors)
      .def("read_tensors", [](const Call& call) { return tensors_of(call.reads()); })
      .def("written_tensors", [](const Call& call) { return tensors_of(call.writes()); })
      .def("are_new",
           [](const Call& call, const Tensors& results) { return call.are_new(results); })
      .def("outputs", [](const Call& call, py::handle result) {
        return call.outputs(tensors_in(to_value(result)));
      });

  module.def("storage_id", storage_id);
  module.def("is_exact", is_exact);
  module.def("rounding_eps", [](const Call& call, const at::Tensor& output) {
    return rounding_eps(call.op().name, output);
  });
  module.def("jitter", [](const Call& call, const Tensors& outputs, std::uint64_t seed,
                          bool mirrored, double least_eps) {
    jitter(call.op().name, call.tensors(), outputs, seed, mirrored, least_eps);
  });
}

}  // namespace gradaudit
