// One `wgmma` tile as CuTe lays it out and describes it: c = a bᵀ, each 64 × 64 and row by row.
#include <cute/tensor.hpp>

using namespace cute;

template <class Instruction, class RightAtom, bool LEFT_IN_REGISTERS, bool FENCES = true,
          bool WAITS = true>
__device__ void multiply(const half_t* a, const half_t* b, float* c) {
  __shared__ alignas(1024) half_t shared_a[64 * 64], shared_b[64 * 64];
  auto shape = Shape<_64, _64>{};
  auto rows = make_layout(shape, LayoutRight{});
  auto left = make_tensor(make_smem_ptr(shared_a),
                          tile_to_shape(GMMA::Layout_K_SW128_Atom<half_t>{}, shape));
  auto right = make_tensor(make_smem_ptr(shared_b), tile_to_shape(RightAtom{}, shape));
  for (int i = threadIdx.x; i < 64 * 64; i += 128)
    left(i / 64, i % 64) = a[i], right(i / 64, i % 64) = b[i];
  if (FENCES) asm volatile("fence.proxy.async.shared::cta;");
  __syncthreads();
  auto mma = make_tiled_mma(Instruction{});
  auto own = mma.get_slice(threadIdx.x);
  auto results = own.partition_C(make_tensor(make_gmem_ptr(c), rows));
  auto totals = own.make_fragment_C(results);
  auto lefts = own.make_fragment_A(own.partition_A(left));
  if constexpr (LEFT_IN_REGISTERS) copy(own.partition_A(make_tensor(make_gmem_ptr(a), rows)), lefts);
  clear(totals);
  warpgroup_arrive();
  gemm(mma, lefts, own.make_fragment_B(own.partition_B(right)), totals);
  warpgroup_commit_batch();
  if (WAITS) warpgroup_wait<0>();
  copy(totals, results);
}

using Plain = SM90_64x64x16_F32F16F16_SS<GMMA::Major::K, GMMA::Major::K>;
using Transposed = SM90_64x64x16_F32F16F16_RS<GMMA::Major::K, GMMA::Major::MN>;
using AlongDepth = GMMA::Layout_K_SW128_Atom<half_t>;

#define KERNEL(name, ...) \
  extern "C" __global__ void name(const half_t* a, const half_t* b, float* c) { \
    multiply<__VA_ARGS__>(a, b, c); \
  }
KERNEL(plain, Plain, AlongDepth, false)
KERNEL(transposed, Transposed, GMMA::Layout_MN_SW128_Atom<half_t>, true)
KERNEL(no_fence, Plain, AlongDepth, false, false)
KERNEL(no_wait, Plain, AlongDepth, false, true, false)
