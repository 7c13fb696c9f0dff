// Runs a compiled model with TVM's own runtime, for a CPU that is emulated and has no Python.
// Tensors come on standard input and leave on standard output: a line with their count, and for
// each a line with its type, rank and sizes, followed by its bytes. A request starts with the
// function's name, whether to watch it, and after the count of tensors that of its states, with
// their names. States stay here. A watched run first writes each kernel's name with each of its
// results, and then an empty line.
#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/module.h>
#include <tvm/ffi/function.h>

#include <cstdlib>
#include <iostream>
#include <map>
#include <set>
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

// The virtual machine's instrument. A kernel's results are the arguments allocated for it.
struct Watcher {
  bool is_on = false;
  std::set<void*> unwritten;

  void See(ffi::PackedArgs call) {
    const int kName = 1, kIsBefore = 2, kResult = 3;
    if (!is_on || call[kIsBefore].cast<bool>()) return;
    auto name = call[kName].cast<std::string>();
    if (name == "vm.builtin.alloc_tensor") unwritten.insert(call[kResult].cast<ffi::Tensor>().data_ptr());
    if (name.rfind("vm.builtin.", 0) == 0) return;
    for (int index = kResult + 1; index < call.size(); ++index) {
      auto tensor = call[index].as<ffi::Tensor>();
      if (tensor && unwritten.erase(tensor->data_ptr())) {
        std::cout << name << '\n';
        Write(*tensor);
      }
    }
  }
};

int main(int, char** arguments) {
  const int kPooledAllocator = 2;
  ffi::Module library = ffi::Module::LoadFromFile(arguments[1]);
  auto machine = library->GetFunction("vm_load_executable").value()().cast<ffi::Module>();
  machine->GetFunction("vm_initialization").value()(static_cast<int>(kDLCPU), 0, kPooledAllocator);
  Watcher watcher;
  machine->GetFunction("set_instrument").value()(ffi::Function::FromPacked(
      [&](ffi::PackedArgs call, ffi::Any*) { watcher.See(call); }));
  std::string function;
  std::map<std::string, ffi::Tensor> states;
  for (size_t count, state_count; std::cin >> function >> watcher.is_on >> count >> state_count;) {
    std::vector<std::string> names(state_count);
    for (std::string& name : names) std::cin >> name;
    ffi::Function run = machine->GetFunction(function).value();
    watcher.unwritten.clear();
    std::vector<ffi::Tensor> inputs;
    while (inputs.size() < count) inputs.push_back(Read());
    for (const std::string& name : names) {
      if (!states.count(name)) states[name] = machine->GetFunction("new_" + name).value()().cast<ffi::Tensor>();
      inputs.push_back(states[name]);
    }
    std::vector<ffi::AnyView> views(inputs.begin(), inputs.end());
    ffi::Any result;
    run.CallPacked(views.data(), views.size(), &result);
    if (watcher.is_on) std::cout << '\n';
    auto only = result.as<ffi::Tensor>();
    auto outputs = only ? ffi::Array<ffi::Tensor>{*only} : result.cast<ffi::Array<ffi::Tensor>>();
    // An entry returns its states last.
    outputs.resize(outputs.size() - state_count);
    std::cout << outputs.size() << '\n';
    for (const ffi::Tensor& output : outputs) Write(output);
    std::cout.flush();
  }
}
