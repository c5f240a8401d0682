# The GPU check rebuilds these one by one.
set(CMAKE_UNITY_BUILD OFF)

anyshard_cuda_backend(
  SOURCES
    attention.cu
    attention_exact.cu
    attention_tensor.cu
    blas.cc
    context.cc
    cuda_backend.cc
    graphs.cc
    grouped_matmul.cc
    matmul.cc
    module.cc
    multiply_few.cu
    multiply_many.cu
    nccl_environment.cc
    nccl_network.cc
    packing.cu
    product_inputs.cu
    product_outputs.cu
    recurrent.cu
    rope.cu
    route.cu
    rows.cu
    sampling.cu
    select.cu
    slab_pool.cc
    status.cc
    streams.cu
    transfers.cc
    tuning.cc
    weights.cc
  DEPS
    anyshard_build_id
    anyshard_base)
