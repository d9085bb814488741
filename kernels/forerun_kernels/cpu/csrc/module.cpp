// The module `_forerun_cpu`. It trusts the addresses and shapes that it is given: kernels/forerun_kernels/cpu checks
// them.
#include "program.h"
#include "python.h"

namespace forerun::python {
namespace {

// Runs `work` without the GIL, alone on the back end, in the same floating-point mode as its threads.
template <class Work>
auto natively(Backend& backend, Work work) {
  std::unique_ptr<PyThreadState, decltype(&PyEval_RestoreThread)> released(PyEval_SaveThread(), PyEval_RestoreThread);
  std::lock_guard turn(backend.turn);
  FloatMode mode;
  return work();
}

Reference none() { return Reference(Py_NewRef(Py_None)); }

Reference with_bytes(Owned<Matrix> matrix) {
  long long bytes = matrix.value.bytes;
  return checked(Py_BuildValue("OL", wrap(std::make_unique<Owned<Matrix>>(std::move(matrix))).get(), bytes));
}

Reference list_instruction_sets(Items) {
  return tuple_of(instruction_sets(), [](const InstructionSet& set) { return PyUnicode_FromString(set.name.c_str()); });
}

Reference new_backend(Items arguments) {
  auto name = arguments.next<std::string>();
  return wrap(std::make_unique<Backend>(name, arguments.next<int>()));
}

Reference pack(Items arguments) {
  Backend& backend = arguments.capsule<Backend>();
  Unpacked source;
  Matrix shape;
  arguments.fill(source, shape.format, shape.outputs, shape.inputs, shape.group_size);
  return with_bytes(natively(backend, [&] {
    Owned<Matrix> matrix = backend.new_matrix(shape.format, shape.outputs, shape.inputs, shape.group_size);
    backend.kernels.pack(source, matrix.value, backend.pool);
    return matrix;
  }));
}

Reference quantize(Items arguments) {
  Backend& backend = arguments.capsule<Backend>();
  Matrix source, shape;
  Columns columns;
  arguments.fill(source, columns.order, columns.importance, shape.format, shape.inputs, shape.group_size);
  return with_bytes(natively(backend, [&] {
    Owned<Matrix> matrix = backend.new_matrix(shape.format, source.outputs, shape.inputs, shape.group_size);
    backend.kernels.quantize(source, columns, matrix.value, backend.pool);
    return matrix;
  }));
}

Reference group_experts(Items arguments) {
  auto lists = std::make_unique<ExpertLists>();
  arguments.fill(lists->gate_ups, lists->downs);
  return wrap(std::move(lists));
}

Reference new_cache(Items arguments) {
  Backend& backend = arguments.capsule<Backend>();
  Cache shape{};
  arguments.fill(shape.format, shape.blocks, shape.block_size, shape.heads, shape.head_dim);
  return wrap(std::make_unique<Owned<Cache>>(backend.new_cache(shape)));
}

Reference new_program(Items) { return wrap(std::make_unique<Program>()); }

template <class Op>
Reference record(Items arguments) {
  Program& program = arguments.capsule<Program>();
  program.push_back(arguments.next<Op>());
  return none();
}

Reference run_program(Items arguments) {
  Backend& backend = arguments.capsule<Backend>();
  Program& program = arguments.capsule<Program>();
  natively(backend, [&] { run(program, backend.kernels, backend.pool); });
  return none();
}

Reference sample_rows(Items arguments) {
  Backend& backend = arguments.capsule<Backend>();
  View logits = arguments.next<View>();
  std::vector<SampleRow> rows = arguments.rest<SampleRow>();
  auto results = natively(backend, [&] { return sample(backend.kernels, logits, rows, backend.pool); });
  return tuple_of(results, [](const Sampled& result) {
    Reference top = tuple_of(result.top, [](auto entry) { return Py_BuildValue("id", entry.first, entry.second); });
    return Py_BuildValue("iddO", int(result.token), result.margin, result.logprob, top.get());
  });
}

Reference read_bandwidth(Items arguments) {
  Backend& backend = arguments.capsule<Backend>();
  Index bytes = arguments.next<Index>();
  return checked(PyFloat_FromDouble(natively(backend, [&] { return backend.read_bandwidth(bytes); })));
}

template <Reference (*Function)(Items)>
constexpr PyMethodDef method(const char* name) {
  return {name, exported<Function>, METH_VARARGS, nullptr};
}

PyMethodDef methods[] = {
    method<list_instruction_sets>("instruction_sets"),
    method<new_backend>("new_backend"),
    method<pack>("pack"),
    method<quantize>("quantize"),
    method<group_experts>("group_experts"),
    method<new_cache>("new_cache"),
    method<new_program>("new_program"),
    method<record<Embed>>("record_embed"),
    method<record<RmsNorm>>("record_rms_norm"),
    method<record<Linear>>("record_linear"),
    method<record<Rotate>>("record_rotate"),
    method<record<Store>>("record_store"),
    method<record<Move>>("record_move"),
    method<record<Attend>>("record_attend"),
    method<record<Glu>>("record_glu"),
    method<record<MixExperts>>("record_mix_experts"),
    method<record<Convolve>>("record_convolve"),
    method<record<DeltaRule>>("record_delta_rule"),
    method<record<Scale>>("record_scale"),
    method<record<SoftCap>>("record_soft_cap"),
    method<record<TakeRows>>("record_take_rows"),
    method<record<PutRows>>("record_put_rows"),
    method<record<AddUp>>("record_add_up"),
    method<record<Gather>>("record_gather"),
    method<run_program>("run"),
    method<sample_rows>("sample"),
    method<read_bandwidth>("read_bandwidth"),
    {},
};

PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "_forerun_cpu", nullptr, -1, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace
}  // namespace forerun::python

PyMODINIT_FUNC PyInit__forerun_cpu() {
  forerun::python::Reference module(PyModule_Create(&forerun::python::definition));
  if (!module || PyModule_AddStringConstant(module.get(), "DIGEST", FORERUN_DIGEST) < 0) return nullptr;
  return module.release();
}
