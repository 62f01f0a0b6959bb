// A threadgroup's threads as fibers, behind the interface of IREE's libraries for the CPU.
#pragma once
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <ucontext.h>

namespace standin {

constexpr unsigned SIMD = 32, MOST_THREADS = 1024, STACK_BYTES = 64 << 10;

struct Dispatch {
    uint32_t size_x, size_y;
    uint16_t size_z, constant_count;
    uint32_t count_x, count_y;
    uint16_t count_z;
    uint8_t concurrency, binding_count;
    const uint32_t *constants;
    void *const *bindings;
    const size_t *lengths;
};

struct Workgroup {
    uint32_t x, y;
    uint16_t z;
};

struct Attributes {
    uint64_t flags;
    uint16_t pages;
    uint8_t constant_count, binding_count;
    uint32_t size_x, size_y;
    uint16_t size_z, parameter_count;
    uint64_t reserved[5];
};

struct Header {
    uint32_t version;
    const char *name;
    uint32_t features, sanitizer;
};

using Export = int (*)(const void *, const Dispatch *, const Workgroup *);

struct Library {
    const Header *header;
    size_t imports[2];
    uint32_t count;
    const Export *exports;
    const Attributes *attributes;
    const void *parameters, *occupancy;
    const char *const *names;
    size_t unused[7];
};

enum class Waits { no, for_simd, for_group, ended };

inline const Dispatch *dispatch;
inline const Workgroup *workgroup;
inline const char *fault;
inline unsigned current;
inline uint64_t runs;
inline void (*body)();
inline ucontext_t scheduler, fibers[MOST_THREADS];
inline Waits waits[MOST_THREADS];
inline char stacks[MOST_THREADS][STACK_BYTES];

inline bool holds(bool condition, const char *complaint) {
    if (!condition && !fault) fault = complaint;
    return condition;
}

// Kernels read whole words, even of a tensor of bytes.
inline bool is_bound(const void *start, size_t bytes) {
    for (int i = 0; i < dispatch->binding_count; i++)
        if (dispatch->bindings[i] == start && bytes <= (dispatch->lengths[i] + 3) / 4 * 4) return true;
    return start == dispatch->constants && bytes <= 4u * dispatch->constant_count;
}

inline void wait(Waits what) {
    waits[current] = what;
    swapcontext(&fibers[current], &scheduler);
}

template <class T> T exchange(T value, unsigned lane) {
    static T offered[MOST_THREADS];
    offered[current] = value;
    wait(Waits::for_simd);
    value = offered[current / SIMD * SIMD + lane];
    wait(Waits::for_simd);
    return value;
}

// Until all of a SIMD group's threads wait for the others, or have ended.
inline void advance(unsigned first, unsigned end, bool backwards) {
    for (bool shuffles = true; shuffles && !fault;) {
        for (unsigned i = first; i < end; i++) {
            current = backwards ? end - 1 - i + first : i;
            swapcontext(&scheduler, &fibers[current]);
        }
        shuffles = waits[first] == Waits::for_simd;
        for (unsigned i = first; i < end; i++)
            holds(waits[i] == waits[first], "a barrier or shuffle that not all threads reach");
    }
}

// Each SIMD group runs ahead as far as it may, in an order that changes, so a missing barrier shows.
inline void run_fibers(unsigned threads) {
    for (unsigned i = 0; i < threads; i++) {
        getcontext(&fibers[i]);
        fibers[i].uc_stack = {stacks[i], 0, STACK_BYTES};
        makecontext(&fibers[i], [] { body(), wait(Waits::ended); }, 0);
    }
    unsigned groups = (threads + SIMD - 1) / SIMD, turn = workgroup->x;
    do {
        bool backwards = turn++ % 3 == 0;
        for (unsigned i = 0; i < groups; i++) {
            unsigned first = (backwards ? groups - 1 - i : i) * SIMD;
            advance(first, first + SIMD < threads ? first + SIMD : threads, backwards);
        }
        for (unsigned i = 0; i < threads; i++)
            holds(waits[i] == waits[0], "a barrier that not all threads reach");
    } while (waits[0] != Waits::ended && !fault);
}

inline int run(const char *name, const Dispatch *launch, const Workgroup *group, unsigned threads,
               bool meets, void (*function)()) {
    dispatch = launch, workgroup = group, body = function, fault = nullptr, runs++;
    if (meets) run_fibers(threads);
    else for (current = 0; current < threads; current++) body();
    if (fault) fprintf(stderr, "%s: %s\n", name, fault);
    return fault != nullptr;
}

// Threadgroup memory starts as NaNs.
template <class T> void spoil(T &memory, uint64_t &spoiled_in) {
    if (spoiled_in != runs) __builtin_memset(&memory, 0xFF, sizeof memory);
    spoiled_in = runs;
}

}  // namespace standin
