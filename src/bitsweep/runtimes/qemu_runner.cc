// Runs a compiled model with TVM's own runtime, for a CPU that is emulated and has no Python.
// Tensors come on standard input and leave on standard output: a line with their count, and for
// each a line with its type, rank and sizes, followed by its bytes.
#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/module.h>
#include <tvm/ffi/function.h>

#include <cstdlib>
#include <iostream>
#include <vector>

namespace ffi = tvm::ffi;

struct Aligned {
  void AllocData(DLTensor* tensor) {
    tensor->data = std::aligned_alloc(64, (ffi::GetDataSize(*tensor) / 64 + 1) * 64);
  }
  void FreeData(DLTensor* tensor) { std::free(tensor->data); }
};

ffi::Tensor Read() {
  std::string dtype;
  size_t rank;
  std::cin >> dtype >> rank;
  std::vector<int64_t> shape(rank);
  for (int64_t& size : shape) std::cin >> size;
  std::cin.ignore();
  auto tensor = ffi::Tensor::FromNDAlloc(Aligned(), ffi::Shape(shape), ffi::StringToDLDataType(dtype),
                                         DLDevice{kDLCPU, 0});
  std::cin.read(static_cast<char*>(tensor.data_ptr()), ffi::GetDataSize(tensor));
  return tensor;
}

void Write(const ffi::Tensor& tensor) {
  std::cout << ffi::DLDataTypeToString(tensor.dtype()) << ' ' << tensor.ndim();
  for (int64_t size : tensor.shape()) std::cout << ' ' << size;
  std::cout << '\n';
  std::cout.write(static_cast<char*>(tensor.data_ptr()) + tensor.byte_offset(), ffi::GetDataSize(tensor));
}

int main(int, char** arguments) {
  const int kPooledAllocator = 2;
  ffi::Module library = ffi::Module::LoadFromFile(arguments[1]);
  auto machine = library->GetFunction("vm_load_executable").value()().cast<ffi::Module>();
  machine->GetFunction("vm_initialization").value()(static_cast<int>(kDLCPU), 0, kPooledAllocator);
  ffi::Function run = machine->GetFunction("main").value();
  for (size_t count; std::cin >> count;) {
    std::vector<ffi::Tensor> inputs;
    while (inputs.size() < count) inputs.push_back(Read());
    std::vector<ffi::AnyView> views(inputs.begin(), inputs.end());
    ffi::Any result;
    run.CallPacked(views.data(), views.size(), &result);
    auto only = result.as<ffi::Tensor>();
    auto outputs = only ? ffi::Array<ffi::Tensor>{*only} : result.cast<ffi::Array<ffi::Tensor>>();
    std::cout << outputs.size() << '\n';
    for (const ffi::Tensor& output : outputs) Write(output);
    std::cout.flush();
  }
}
