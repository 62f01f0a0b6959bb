// The machine's own limits: FMA throughput, and the rate of reading memory. See limits.py.
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#if defined(__AVX512F__)
#define VECTOR_BYTES 64
#elif defined(__AVX__)
#define VECTOR_BYTES 32
#else
#define VECTOR_BYTES 16
#endif
typedef float vector __attribute__((vector_size(VECTOR_BYTES)));

enum { CHAINS = 12, STEPS = 10000000, BYTES = 512 << 20, STREAMS = 4, MOST_THREADS = 256 };
static long threads;
static vector *memory;
static volatile float sink, seed = 1e-9f;

static void *multiply(void *unused) {
  vector sums[CHAINS], factor = (vector){0} + seed;
  for (int i = 0; i < CHAINS; i++) sums[i] = factor + (float)i;
  for (long step = 0; step < STEPS; step++)
#pragma GCC unroll 12
    for (int i = 0; i < CHAINS; i++) sums[i] = sums[i] * factor + factor;
  for (int i = 0; i < CHAINS; i++) sink += sums[i][0];
  return unused;
}

static void *read_share(void *thread) {
  long count = BYTES / VECTOR_BYTES / threads / STREAMS;
  vector sums[STREAMS] = {0}, *start = memory + (long)thread * count * STREAMS;
  for (long i = 0; i < count; i++)
    for (int stream = 0; stream < STREAMS; stream++) sums[stream] += start[stream * count + i];
  for (int stream = 0; stream < STREAMS; stream++) sink += sums[stream][0];
  return NULL;
}

static double best_seconds(void *(*work)(void *)) {
  double best = 1e9;
  for (int round = 0; round < 9; round++) {
    pthread_t running[MOST_THREADS];
    struct timespec start, end;
    clock_gettime(CLOCK_MONOTONIC, &start);
    for (long i = 0; i < threads; i++) pthread_create(&running[i], NULL, work, (void *)i);
    for (long i = 0; i < threads; i++) pthread_join(running[i], NULL);
    clock_gettime(CLOCK_MONOTONIC, &end);
    double seconds = end.tv_sec - start.tv_sec + (end.tv_nsec - start.tv_nsec) / 1e9;
    if (seconds < best) best = seconds;
  }
  return best;
}

int main(int count, char **arguments) {
  threads = count == 2 ? atol(arguments[1]) : 0;
  if (threads < 1 || threads > MOST_THREADS || !(memory = aligned_alloc(2 << 20, BYTES))) return 2;
#ifdef MADV_HUGEPAGE
  madvise(memory, BYTES, MADV_HUGEPAGE);
#endif
  memset(memory, 0x3c, BYTES);
  double flops = 2.0 * CHAINS * STEPS * (VECTOR_BYTES / 4) * threads;
  printf("%f %f\n", flops / best_seconds(multiply) / 1e9, BYTES / best_seconds(read_share) / 1e9);
}
