// A process-group backend that refuses what NCCL refuses, and sends the rest over gloo.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "kernels.h"

namespace sim {

using Tensors = std::vector<Tensor>;
using Work = c10::intrusive_ptr<c10d::Work>;

// Gloo's own work would give DDP the host views as the result.
class Finished final : public c10d::Work {
 public:
  explicit Finished(Tensors outputs) : outputs_(std::move(outputs)) { finish(); }
  Tensors result() override { return outputs_; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
    future->markCompleted(outputs_);
    return future;
  }

 private:
  Tensors outputs_;
};

class Collectives final : public c10d::Backend {
 public:
  Collectives(c10::intrusive_ptr<c10d::Backend> gloo, int device)
      : Backend(gloo->getRank(), gloo->getSize()), gloo(std::move(gloo)), device_(kType, device) {}

  const c10::intrusive_ptr<c10d::Backend> gloo;

  const std::string getBackendName() const override { return "simccl"; }
  c10::intrusive_ptr<Options> getBackendOptions() override { return gloo->getBackendOptions(); }
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return gloo->getSequenceNumberForGroup(); }

  Work barrier(const c10d::BarrierOptions& options) override {
    synchronize();
    return finished(gloo->barrier(options), {});
  }
  Work broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    auto views = checked(tensors);
    return finished(gloo->broadcast(views, options), tensors);
  }
  Work allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    auto views = checked(tensors);
    return finished(gloo->allreduce(views, reducing(options)), tensors);
  }
  Work allreduce_coalesced(
      Tensors& tensors, const c10d::AllreduceCoalescedOptions& options) override {
    for (auto& tensor : tensors) {
      Tensors one{tensor};
      allreduce(one, options);
    }
    return c10::make_intrusive<Finished>(tensors);
  }
  Work reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    auto views = checked(tensors);
    return finished(gloo->reduce(views, reducing(options)), tensors);
  }
  Work allgather(
      std::vector<Tensors>& outputs, Tensors& inputs,
      const c10d::AllgatherOptions& options) override {
    auto to = checked(outputs);
    auto from = checked(inputs);
    return finished(gloo->allgather(to, from, options), outputs.at(0));
  }
  Work _allgather_base(
      Tensor& output, Tensor& input, const c10d::AllgatherOptions& options) override {
    // NCCL goes by the number of elements alone, and lets the input lie within the output.
    auto to = checked(output).view(-1), from = checked(input).flatten().clone();
    return finished(gloo->_allgather_base(to, from, options), {output});
  }
  Work allgather_into_tensor_coalesced(
      Tensors& outputs, Tensors& inputs, const c10d::AllgatherOptions& options) override {
    for (size_t i = 0; i < inputs.size(); ++i) _allgather_base(outputs[i], inputs[i], options);
    return c10::make_intrusive<Finished>(outputs);
  }
  Work _reduce_scatter_base(
      Tensor& output, Tensor& input, const c10d::ReduceScatterOptions& options) override {
    auto to = checked(output).view(-1), from = checked(input).flatten();
    return finished(gloo->_reduce_scatter_base(to, from, reducing(options)), {output});
  }
  Work reduce_scatter_tensor_coalesced(
      Tensors& outputs, Tensors& inputs, const c10d::ReduceScatterOptions& options) override {
    for (size_t i = 0; i < inputs.size(); ++i) _reduce_scatter_base(outputs[i], inputs[i], options);
    return c10::make_intrusive<Finished>(outputs);
  }
  Work gather(
      std::vector<Tensors>& outputs, Tensors& inputs, const c10d::GatherOptions& options) override {
    auto to = checked(outputs);
    auto from = checked(inputs);
    return finished(gloo->gather(to, from, options), {});
  }
  Work scatter(
      Tensors& outputs, std::vector<Tensors>& inputs,
      const c10d::ScatterOptions& options) override {
    auto to = checked(outputs);
    auto from = checked(inputs);
    return finished(gloo->scatter(to, from, options), outputs);
  }
  Work alltoall_base(
      Tensor& output, Tensor& input, std::vector<int64_t>& output_sizes,
      std::vector<int64_t>& input_sizes, const c10d::AllToAllOptions& options) override {
    auto to = checked(output), from = checked(input);
    return finished(gloo->alltoall_base(to, from, output_sizes, input_sizes, options), {output});
  }
  // These two must not wait, or ranks that both send first would block each other.
  Work send(Tensors& tensors, int rank, int tag) override {
    auto views = checked(tensors);
    return gloo->send(views, rank, tag);
  }
  Work recv(Tensors& tensors, int rank, int tag) override {
    auto views = checked(tensors);
    return gloo->recv(views, rank, tag);
  }

 private:
  Tensor checked(const Tensor& tensor) const {
    TORCH_CHECK(is_sim(tensor), "Tensors must be on the GPU, but one is on ", tensor.device());
    TORCH_CHECK(
        tensor.device() == device_, "Duplicate GPU detected: the rank that owns ", device_,
        " passed a tensor on ", tensor.device());
    TORCH_CHECK(tensor.is_non_overlapping_and_dense(), "Tensors must be non-overlapping and dense");
    TORCH_CHECK(
        tensor.scalar_type() != c10::kShort, "Input tensor data type is not supported: Short");
    return host_view(tensor);
  }

  template <class T>
  std::vector<T> checked(const std::vector<T>& items) const {
    std::vector<T> views;
    for (const auto& item : items) views.push_back(checked(item));
    return views;
  }

  template <class T>
  static const T& reducing(const T& options) {
    using Op = c10d::ReduceOp;
    Op::RedOpType op = options.reduceOp;
    TORCH_CHECK(op != Op::BAND && op != Op::BOR && op != Op::BXOR, "Cannot use a bitwise ReduceOp");
    return options;
  }

  static Work finished(const Work& work, Tensors outputs) {
    work->wait();
    return c10::make_intrusive<Finished>(std::move(outputs));
  }

  c10::Device device_;
};

}  // namespace sim
