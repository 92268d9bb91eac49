// Operators on the simulated GPU. They check devices as CUDA's do, and then run the CPU's kernels.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/autocast_mode.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>

#include "memory.h"

namespace sim {

using at::Tensor;

inline bool is_sim(const Tensor& tensor) { return tensor.defined() && tensor.is_privateuseone(); }

inline size_t bytes_needed(const Tensor& tensor) {
  return at::detail::computeStorageNbytes(
      tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset());
}

// A CPU tensor over the memory of a device tensor, which it keeps alive.
inline Tensor host_view(const Tensor& tensor) {
  if (!is_sim(tensor)) return tensor;
  const auto& storage = tensor.storage();
  TORCH_CHECK(
      bytes_needed(tensor) <= storage.nbytes(),
      "an illegal memory access was encountered: the tensor's storage has been freed");
  auto release = [](void* owner) { delete static_cast<c10::Storage*>(owner); };
  c10::DataPtr data(storage.mutable_data(), new c10::Storage(storage), release, c10::kCPU);
  c10::Storage shared({}, storage.nbytes(), std::move(data), c10::GetCPUAllocator(), true);
  auto view = at::detail::make_tensor<c10::TensorImpl>(
      std::move(shared), c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(
      tensor.sizes(), tensor.strides(), tensor.storage_offset());
  return view;
}

inline Tensor empty(
    c10::IntArrayRef sizes, std::optional<c10::ScalarType> dtype, std::optional<c10::Layout>,
    std::optional<c10::Device> device, std::optional<bool> pin,
    std::optional<c10::MemoryFormat> format) {
  TORCH_CHECK(!pin.value_or(false), "Only dense CPU tensors can be pinned");
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(
      sizes, &immortal<DeviceMemory>(), c10::DispatchKeySet(c10::DispatchKey::PrivateUse1),
      c10::dtype_or_default(dtype), format);
}

inline Tensor& set_storage(
    Tensor& tensor, c10::Storage storage, int64_t offset, c10::IntArrayRef sizes,
    c10::IntArrayRef strides) {
  TORCH_CHECK(
      storage.device() == tensor.device(), "Attempted to set the storage of a tensor on ",
      tensor.device(), " to a storage on ", storage.device());
  auto* impl = tensor.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(storage);
  impl->set_storage_offset(offset);
  strides.data() ? impl->set_sizes_and_strides(sizes, strides) : impl->set_sizes_contiguous(sizes);
  if (bytes_needed(tensor) > storage.nbytes()) resize_storage(storage, bytes_needed(tensor));
  return tensor;
}

inline Tensor empty_strided(
    c10::IntArrayRef sizes, c10::IntArrayRef strides, std::optional<c10::ScalarType> dtype,
    std::optional<c10::Layout> layout, std::optional<c10::Device> device, std::optional<bool> pin) {
  auto tensor = empty({0}, dtype, layout, device, pin, {});
  return set_storage(tensor, tensor.storage(), 0, sizes, strides);
}

inline const Tensor& resize(
    const Tensor& tensor, c10::IntArrayRef sizes, std::optional<c10::MemoryFormat> format) {
  Tensor same = tensor;
  if (tensor.sizes() != sizes) set_storage(same, same.storage(), same.storage_offset(), sizes, {});
  if (format) tensor.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  return tensor;
}

inline Tensor copy(const Tensor& from, const Tensor& to, bool non_blocking) {
  if (non_blocking && to.is_cpu() && immortal<PinnedMemory>().contains(to.storage().data())) {
    immortal<PendingCopies>().add(host_view(from), to);
    return to;
  }
  if (from.is_cpu() || to.is_cpu()) synchronize();
  host_view(to).copy_(host_view(from));
  return to;
}

// One call of a CPU kernel on device tensors.
class HostCall {
 public:
  static void run(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
    const auto& schema = op.schema();
    HostCall call(schema);
    auto argument = stack->end() - schema.arguments().size();
    for (const auto& formal : schema.arguments()) {
      bool is_written = formal.alias_info() && formal.alias_info()->isWrite();
      // Indexing takes its list of indices from the CPU too.
      bool may_be_on_host = formal.name() == "indices" && argument->isList();
      map(*argument, [&](const Tensor& tensor) {
        return may_be_on_host && !is_sim(tensor) ? tensor : call.to_host(tensor, is_written);
      });
      if (argument->isDevice() && argument->toDevice().is_privateuseone()) {
        call.device_ = argument->toDevice();
        *argument = c10::Device(c10::kCPU);
      }
      ++argument;
    }
    call.require(!call.has_host_tensor_, c10::kCPU);

    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);

    for (auto& [tensor, view] : call.views_) adopt_resize(tensor, view);
    for (auto result = stack->end() - schema.returns().size(); result != stack->end(); ++result) {
      map(*result, [&](const Tensor& tensor) { return call.to_device(tensor); });
    }
  }

 private:
  explicit HostCall(const c10::FunctionSchema& schema) : schema_(schema) {}

  static void map(c10::IValue& value, const std::function<Tensor(const Tensor&)>& function) {
    if (value.isTensor() && value.toTensor().defined()) {
      value = function(value.toTensor());
    } else if (value.isTensorList() || value.isOptionalTensorList()) {
      auto list = value.toList().copy();
      for (size_t index = 0; index < list.size(); ++index) {
        auto item = list.get(index);
        map(item, function);
        list.set(index, item);
      }
      value = list;
    }
  }

  // A kernel gives an `out` argument its shape, and new memory if the old is too small.
  static void adopt_resize(Tensor& tensor, const Tensor& view) {
    bool has_moved = view.storage().data() != tensor.storage().data();
    if (!has_moved && view.sizes() == tensor.sizes() && view.strides() == tensor.strides()) return;
    set_storage(tensor, tensor.storage(), view.storage_offset(), view.sizes(), view.strides());
    if (has_moved) host_view(tensor).copy_(view);
  }

  void require(bool is_allowed, c10::Device other) const {
    TORCH_CHECK(
        is_allowed, "Expected all tensors to be on the same device, but ", schema_.name(), " got ",
        *device_, " and ", other);
  }

  Tensor to_host(const Tensor& tensor, bool is_written) {
    if (!is_sim(tensor)) {
      has_host_tensor_ |= tensor.dim() > 0 || is_written;  // a kernel may read a CPU scalar
      return tensor;
    }
    if (!device_) device_ = tensor.device();
    require(*device_ == tensor.device(), tensor.device());
    for (auto& [known, view] : views_) {
      if (known.is_same(tensor)) return view;
    }
    return views_.emplace_back(tensor, host_view(tensor)).second;
  }

  Tensor to_device(const Tensor& result) const {
    for (auto& [tensor, view] : views_) {
      if (view.is_same(result)) return tensor;
    }
    auto tensor =
        empty_strided(result.sizes(), result.strides(), result.scalar_type(), {}, device_, {});
    if (auto size = bytes_needed(tensor)) std::memcpy(tensor.data_ptr(), result.data_ptr(), size);
    return tensor;
  }

  const c10::FunctionSchema& schema_;
  std::optional<c10::Device> device_;
  bool has_host_tensor_ = false;
  std::vector<std::pair<Tensor, Tensor>> views_;
};

inline auto host_kernel() { return torch::CppFunction::makeFromBoxedFunction<&HostCall::run>(); }

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) { library.fallback(host_kernel()); }

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize);
  library.impl("_copy_from", copy);
  library.impl("_local_scalar_dense", [](const Tensor& tensor) {
    synchronize();
    return host_view(tensor).item();
  });
  library.impl("record_stream", [](Tensor&, c10::Stream) {});
  // torch lets `parameter.data = ...` change between the CPU and its built-in devices only.
  library.impl("_has_compatible_shallow_copy_type", [](const Tensor& a, const Tensor& b) {
    auto is_dense = [](const Tensor& x) {
      return x.layout() == c10::kStrided && (x.is_cpu() || is_sim(x));
    };
    return is_dense(a) && is_dense(b);
  });

  // These share storage, which a result that is copied from the host would not.
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("is_set_to", at::native::is_set_to);
  library.impl("set_.source_Storage", [](Tensor& tensor, c10::Storage storage) -> Tensor& {
    return at::native::set_(tensor, storage);
  });
  library.impl("set_.source_Storage_storage_offset", set_storage);
  library.impl("set_.source_Tensor", at::native::set_tensor_);
  library.impl("unfold", at::native::unfold);
  library.impl("view", at::native::view);
  library.impl("view_as_complex", at::native::view_as_complex);
  library.impl("view_as_real", at::native::view_as_real);

  // torch's generic kernels for these expect a new device to bring its own convolution.
  library.impl("_convolution", host_kernel());
  library.impl("convolution_backward", host_kernel());
}

// Operators without a derivative need this fallback. torch 2.9 has it for built-in devices only.
TORCH_LIBRARY_IMPL(_, AutogradPrivateUse1, library) {
  auto& dispatcher = c10::Dispatcher::singleton();
  if (!dispatcher.hasBackendFallbackForDispatchKey(c10::DispatchKey::AutogradPrivateUse1)) {
    library.fallback(torch::autograd::basicAutogradNotImplementedFallback());
  }
}

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFallthrough());
}

// The part of CUDA's autocast that a transformer needs. torch's macro wants the name `m`.
TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, m) {
  using namespace at::autocast;
  KERNEL_PRIVATEUSEONE(linear, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(matmul, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(scaled_dot_product_attention, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(layer_norm, fp32)
}

}  // namespace sim
