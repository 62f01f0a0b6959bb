// One warp multiplies 16 × K by 16 × K. NVIDIA's CuTe decides which thread holds which element, so
// the product is right only if the stand-in lays out `mma` and `ldmatrix` as the hardware does.
#include <cute/tensor.hpp>

using namespace cute;

template <class Mma, class LoadB, class MajorB, class A, class B, class C>
__device__ void multiply(const A* a, const B* b, C* c) {
  constexpr int K = 32 / sizeof(A);
  __shared__ alignas(16) A shared_a[16 * K];
  __shared__ alignas(16) B shared_b[16 * K];
  using Wide = SM80_CP_ASYNC_CACHEGLOBAL<uint128_t>;
  Wide::copy(((const uint128_t*)a)[threadIdx.x], ((uint128_t*)shared_a)[threadIdx.x]);
  Wide::copy(((const uint128_t*)b)[threadIdx.x], ((uint128_t*)shared_b)[threadIdx.x]);
  cp_async_fence();
  cp_async_wait<0>();
  __syncthreads();

  auto left = make_tensor(make_smem_ptr(shared_a), Shape<_16, Int<K>>{}, LayoutRight{});
  auto right = make_tensor(make_smem_ptr(shared_b), Shape<_16, Int<K>>{}, MajorB{});
  auto result = make_tensor(make_gmem_ptr(c), Shape<_16, _16>{}, LayoutRight{});
  auto mma = make_tiled_mma(Mma{}, Layout<Shape<_1, _1, _1>>{}, Tile<_16, _16, Int<K>>{});
  auto thread = mma.get_slice(threadIdx.x);
  auto own_a = thread.partition_fragment_A(left);
  auto own_b = thread.partition_fragment_B(right);
  auto own_c = thread.partition_fragment_C(result);
  auto load = [](auto tiled, auto from, auto& into) {
    auto own = tiled.get_slice(threadIdx.x);
    copy(tiled, own.partition_S(from), own.retile_D(into));
  };
  load(make_tiled_copy_A(Copy_Atom<SM75_U32x4_LDSM_N, A>{}, mma), left, own_a);
  load(make_tiled_copy_B(Copy_Atom<LoadB, B>{}, mma), right, own_b);
  clear(own_c);
  gemm(mma, own_a, own_b, own_c);
  copy(own_c, thread.partition_C(result));
}

#define KERNEL(name, A, B, C, ...) \
  extern "C" __global__ void name(const A* a, const B* b, C* c) { multiply<__VA_ARGS__>(a, b, c); }

KERNEL(f16, half_t, half_t, float, SM80_16x8x16_F32F16F16F32_TN, SM75_U32x4_LDSM_N, LayoutRight)
KERNEL(f16_transposed, half_t, half_t, float, SM80_16x8x16_F32F16F16F32_TN, SM75_U16x8_LDSM_T, LayoutLeft)
KERNEL(bf16, bfloat16_t, bfloat16_t, float, SM80_16x8x16_F32BF16BF16F32_TN, SM75_U32x4_LDSM_N, LayoutRight)
KERNEL(s8, int8_t, int8_t, int, SM80_16x8x32_S32S8S8S32_TN, SM75_U32x4_LDSM_N, LayoutRight)
KERNEL(u8, uint8_t, int8_t, int, SM80_16x8x32_S32U8S8S32_TN, SM75_U32x4_LDSM_N, LayoutRight)
