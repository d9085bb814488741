// Conversions between Python's values and the extension's.
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <memory>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <typeinfo>
#include <vector>

#include "backend.h"
#include "sampler.h"
#include "shm_buffer.h"

namespace forerun::python {

// Thrown when Python's error is already set.
struct Failure {};

using Reference = std::unique_ptr<PyObject, decltype([](PyObject* object) { Py_DECREF(object); })>;

inline Reference checked(PyObject* object) {
  if (!object) throw Failure();
  return Reference(object);
}

// Moves a value into a capsule, which frees it.
template <class T>
Reference wrap(std::unique_ptr<T> value) {
  auto free = [](PyObject* capsule) { delete static_cast<T*>(PyCapsule_GetPointer(capsule, typeid(T).name())); };
  Reference capsule = checked(PyCapsule_New(value.get(), typeid(T).name(), free));
  value.release();
  return capsule;
}

template <class T>
T& unwrap(PyObject* capsule) {
  void* value = PyCapsule_GetPointer(capsule, typeid(T).name());
  if (!value) throw Failure();
  return *static_cast<T*>(value);
}

// Reads the items of a tuple in order, each as whatever type it initializes. A struct is a tuple of its fields, and
// a pointer is an address.
class Items {
 public:
  explicit Items(PyObject* tuple) : tuple_(tuple) {}

  template <class T>
  T next() {
    PyObject* item = PyTuple_GetItem(tuple_, at_++);
    if (!item) throw Failure();
    T value = read<T>(item);
    if (PyErr_Occurred()) throw Failure();
    return value;
  }

  template <class... T>
  void fill(T&... fields) {
    ((fields = next<T>()), ...);
  }

  template <class T>
  T& capsule() {
    return unwrap<T>(next<PyObject*>());
  }

  template <class T>
  std::vector<T> rest() {
    std::vector<T> values;
    while (at_ < PyTuple_Size(tuple_)) values.push_back(next<T>());
    return values;
  }

 private:
  template <class T>
  static T read(PyObject* item) {
    if constexpr (std::is_same_v<T, PyObject*>) {
      return item;
    } else if constexpr (std::is_pointer_v<T>) {
      return static_cast<T>(PyLong_AsVoidPtr(item));
    } else if constexpr (std::is_floating_point_v<T>) {
      return PyFloat_AsDouble(item);
    } else if constexpr (std::is_unsigned_v<T>) {
      return PyLong_AsUnsignedLongLong(item);
    } else if constexpr (std::is_scalar_v<T>) {
      return T(PyLong_AsLongLong(item));
    } else if constexpr (std::is_same_v<T, std::string>) {
      const char* text = PyUnicode_AsUTF8(item);
      return text ? text : "";
    } else if constexpr (std::is_same_v<T, Matrix> || std::is_same_v<T, Cache>) {
      return unwrap<Owned<T>>(item).value;
    } else if constexpr (std::is_same_v<T, Experts>) {
      const ExpertLists& lists = unwrap<ExpertLists>(item);
      return {lists.gate_ups.data(), lists.downs.data(), Index(lists.downs.size())};
    } else {
      T value{};
      Items(item).read_fields(value);
      return value;
    }
  }

  template <class T>
  void read_fields(std::vector<T>& values) {
    values = rest<T>();
  }

  void read_fields(View& v) { fill(v.data, v.rows, v.width, v.stride); }
  void read_fields(Rows& v) { fill(v.positions, v.sequences, v.tables, v.table_count, v.table_width, v.detours); }
  void read_fields(Unpacked& v) { fill(v.weights, v.scales, v.zeros, v.row_scales, v.bias); }
  void read_fields(Embed& v) { fill(v.table, v.tokens, v.out); }
  void read_fields(RmsNorm& v) { fill(v.x, v.weight, v.width, v.eps, v.out); }
  void read_fields(Linear& v) { fill(v.x, v.order, v.matrix, v.out, v.add); }
  void read_fields(Rotate& v) { fill(v.x, v.positions, v.cos_sin, v.head_dim); }
  void read_fields(Store& v) { fill(v.keys, v.values, v.cache, v.rows); }
  void read_fields(Move& v) { fill(v.cache, v.sources, v.targets, v.count); }
  void read_fields(Attend& v) { fill(v.queries, v.cache, v.rows, v.out, v.window, v.scale, v.sinks); }
  void read_fields(Activation& v) { fill(v.kind, v.alpha, v.limit); }
  void read_fields(Glu& v) { fill(v.gate, v.up, v.out, v.activation); }
  void read_fields(Routing& v) { fill(v.top_k, v.renormalize, v.scales); }
  void read_fields(MixExperts& v) { fill(v.x, v.logits, v.routing, v.experts, v.activation, v.out); }
  void read_fields(Runs& v) { fill(v.table, v.count, v.saves, v.skips); }
  void read_fields(Convolve& v) { fill(v.x, v.weight, v.states, v.slots, v.runs, v.out); }
  void read_fields(Scale& v) { fill(v.x, v.factor, v.out, v.add); }
  void read_fields(SoftCap& v) { fill(v.x, v.cap); }
  void read_fields(PutRows& v) { fill(v.x, v.index, v.out); }
  void read_fields(TakeRows& v) { fill(v.x, v.index, v.out); }
  void read_fields(ShmBuffer& v) { fill(v.memory, v.bytes, v.rank, v.size, v.spin_seconds, v.deadline_seconds); }
  void read_fields(AddUp& v) { fill(v.shm, v.partial, v.total); }
  void read_fields(Gather& v) { fill(v.shm, v.part, v.whole, v.column); }

  void read_fields(DeltaRule& v) {
    fill(v.queries, v.keys, v.values, v.decays, v.strengths, v.rates, v.decay_bias);
    fill(v.states, v.slots, v.heads, v.key_dim, v.value_dim, v.runs, v.out);
  }

  void read_fields(Adjustments& v) {
    fill(v.vocab, v.bias, v.history, v.mask, v.repetition_penalty, v.presence_penalty, v.frequency_penalty);
  }

  void read_fields(SampleRow& v) {
    fill(v.adjustments, v.pending, v.temperature, v.top_k, v.top_p, v.min_p, v.key, v.logprobs, v.given);
  }

  PyObject* tuple_;
  Py_ssize_t at_ = 0;
};

template <class Range, class Convert>
Reference tuple_of(const Range& values, Convert convert) {
  Reference tuple = checked(PyTuple_New(values.size()));
  Py_ssize_t at = 0;
  for (const auto& value : values) PyTuple_SET_ITEM(tuple.get(), at++, checked(convert(value)).release());
  return tuple;
}

// A module function, whose C++ exceptions become Python's.
template <Reference (*Function)(Items)>
PyObject* exported(PyObject*, PyObject* arguments) {
  try {
    return Function(Items(arguments)).release();
  } catch (const Failure&) {
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::out_of_range& error) {
    PyErr_SetString(PyExc_IndexError, error.what());
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

}  // namespace forerun::python
