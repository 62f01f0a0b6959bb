// Two TMA loads through one stage, by CUTLASS's instructions, read back by CuTe's layout.
#include <cutlass/arch/barrier.h>

#include <cuda/ptx>
#include <cute/arch/copy_sm90_desc.hpp>
#include <cute/arch/copy_sm90_tma.hpp>
#include <cute/tensor.hpp>

using namespace cute;
using cutlass::arch::ClusterBarrier;
using cutlass::arch::ClusterTransactionBarrier;

enum Fault { NONE, NO_FENCE, NO_WAIT, ONE_WARP_WAITS, NO_RELEASE, WRONG_BYTES };
constexpr int ROWS = 24, COLUMNS = 104, BOX = 16;

// CUTLASS leaves these fields to the host, so they come from libcu++.
__device__ void describe(TmaDescriptor& map, const half_t* matrix) {
  using namespace cuda::ptx;
  tensormap_replace_rank(space_shared, &map, 1);
  tensormap_replace_elemtype(space_shared, &map, n32_t<6>{});
  tensormap_replace_swizzle_mode(space_shared, &map, n32_t<3>{});
  tensormap_replace_box_dim(space_shared, &map, n32_t<0>{}, 64);
  tensormap_replace_box_dim(space_shared, &map, n32_t<1>{}, BOX);
  tensormap_replace_element_stride(space_shared, &map, n32_t<0>{}, 1);
  tensormap_replace_element_stride(space_shared, &map, n32_t<1>{}, 1);
  tma_descriptor_replace_addr_in_shared_mem(map, matrix);
  tma_descriptor_replace_dims_strides_in_shared_mem(map, {COLUMNS, ROWS, 1, 1, 1}, {2, 2 * COLUMNS});
}

// The first warp produces, and two more consume. The second box reaches past both edges.
template <Fault FAULT>
__device__ void load(const half_t* matrix, TmaDescriptor* map, half_t* boxes) {
  __shared__ alignas(1024) half_t stage[BOX * 64];
  __shared__ alignas(128) TmaDescriptor draft;
  __shared__ uint64_t full, empty;
  int warp = threadIdx.x / 32;
  if (threadIdx.x == 0) ClusterBarrier::init(&full, 1), ClusterBarrier::init(&empty, 64);
  if (warp == 0) reinterpret_cast<int*>(&draft)[threadIdx.x] = 0;
  __syncthreads();
  if (warp == 0) {
    if (threadIdx.x == 0) describe(draft, matrix);
    __syncwarp();
    tma_descriptor_cp_fence_release(map, draft);
    if (FAULT != NO_FENCE) tma_descriptor_fence_acquire(map);
  }
  auto box = make_tensor(make_smem_ptr(stage), tile_to_shape(GMMA::Layout_K_SW128_Atom<half_t>{},
                                                             Shape<Int<BOX>, _64>{}));
#pragma unroll 1
  for (int turn = 0; turn < 2; turn++) {
    if (threadIdx.x == 0) {
      if (FAULT != NO_RELEASE) ClusterBarrier::wait(&empty, turn ^ 1);
      else if (turn) ClusterBarrier::wait(&full, 0);
      ClusterTransactionBarrier::arrive_and_expect_tx(&full, sizeof stage + (FAULT == WRONG_BYTES));
      SM90_TMA_LOAD_2D::copy(map, &full, 0, stage, 64 * turn, BOX * turn);
    } else if (warp) {
      if (FAULT != NO_WAIT && (FAULT != ONE_WARP_WAITS || warp == 1)) ClusterBarrier::wait(&full, turn);
      for (int row = 0, column = threadIdx.x - 32; row < BOX; row++)
        boxes[(turn * BOX + row) * 64 + column] = box(row, column);
      ClusterBarrier::arrive(&empty);
    }
  }
}

#define KERNEL(name, fault) \
  extern "C" __global__ void name(const half_t* matrix, TmaDescriptor* map, half_t* boxes) { \
    load<fault>(matrix, map, boxes); \
  }
KERNEL(plain, NONE)
KERNEL(no_fence, NO_FENCE)
KERNEL(no_wait, NO_WAIT)
KERNEL(one_warp_waits, ONE_WARP_WAITS)
KERNEL(no_release, NO_RELEASE)
KERNEL(wrong_bytes, WRONG_BYTES)
