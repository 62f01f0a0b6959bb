// Small kernels whose results, faults and counts are known. Each takes two arrays.
#define KERNEL(name, Type) extern "C" __global__ void name(const Type* in, Type* out)
#define THREAD int(threadIdx.x)

// Each thread has 16 words: its fragments of A, B and C, in that order.
KERNEL(raw_mma, unsigned) {
  const unsigned* r = in + 16 * THREAD;
  float* d = (float*)out + 4 * THREAD;
  const float* c = (const float*)r + 6;
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
      "{%10,%11,%12,%13};"
      : "=f"(d[0]), "=f"(d[1]), "=f"(d[2]), "=f"(d[3])
      : "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3]), "r"(r[4]), "r"(r[5]), "f"(c[0]), "f"(c[1]),
        "f"(c[2]), "f"(c[3]));
}

KERNEL(integers, int) {
  int a = in[THREAD], b = in[THREAD + 32] | 1, steps = 0;
  for (unsigned rest = a & 1023; rest; rest >>= 1) steps += rest & 1 ? 3 : 1;
  int results[] = {a / b,      a % b,     a / 7,     int(unsigned(a) / 1000u), a >> (b & 31),
                   __mulhi(a, b), min(a, b), (signed char)a,  steps,  __shfl_xor_sync(~0u, a, 5),
                   __shfl_down_sync(~0u, a, 3, 8),  __shfl_sync(~0u, a, 30)};
  for (int i = 0; i < 12; i++) out[32 * i + THREAD] = results[i];
}

KERNEL(floats, float) {
  float x = in[THREAD];
  float results[] = {expf(x / 64), sinf(x * 1000), logf(fabsf(x)), tanhf(x / 50), 1 / x, rintf(x),
                     floorf(x),    float(int(x)),  erff(x / 50),   fmodf(x, 7)};
  for (int i = 0; i < 10; i++) out[32 * i + THREAD] = results[i];
}

__shared__ volatile float tile[32 * 64];

KERNEL(rows, float) { tile[THREAD] = in[THREAD], out[THREAD] = tile[THREAD]; }
KERNEL(columns, float) { tile[THREAD * 32] = in[THREAD * 8], out[THREAD] = tile[THREAD * 32]; }

KERNEL(past_the_end, float) { out[THREAD] = in[THREAD + 1]; }
KERNEL(past_shared_memory, float) { out[THREAD] = tile[THREAD * int(in[0] + 64)]; }
KERNEL(misaligned, float) { *(float4*)out = *(const float4*)(in + 1); }
KERNEL(no_barrier, float) { tile[THREAD] = in[THREAD], out[THREAD] = tile[THREAD ^ 32]; }
KERNEL(barrier, float) { tile[THREAD] = in[THREAD], __syncthreads(), out[THREAD] = tile[THREAD ^ 32]; }

KERNEL(overwrites_too_soon, float) {
  tile[THREAD] = in[THREAD], __syncthreads();
  out[THREAD] = tile[THREAD ^ 1], tile[THREAD] = 0;
}

KERNEL(barrier_in_a_branch, float) {
  if (THREAD < 40) __syncthreads();
  out[THREAD] = in[THREAD];
}

KERNEL(no_wait, float) {
  unsigned to = __cvta_generic_to_shared((void*)&tile[THREAD]);
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(in + THREAD));
  asm volatile("cp.async.commit_group; cp.async.wait_group 1;");
  __syncthreads();
  out[THREAD] = tile[THREAD];
}
