// MLX's own GEMM, which is known to be right on Apple's GPUs, on the Metal stand-in.
#include <type_traits>

#define threadgroup
#include <metal_stdlib>
#undef constant
#define constant
#define METAL_FUNC inline

// What its headers need besides. The test leaves their `type_traits.h` empty.
namespace metal {
using std::bool_constant, std::conditional_t, std::enable_if_t, std::is_integral, std::is_same_v;
template <class T> using pointer_element_t = std::remove_cv_t<std::remove_pointer_t<T>>;
inline void simdgroup_barrier(mem_flags) {}
}  // namespace metal
using namespace metal;
struct complex64_t {
    float real, imag;
};

#include "mlx/backend/metal/kernels/steel/gemm/gemm.h"

constexpr int SIDE = 32, THREADS = 128;
using Gemm = mlx::steel::GEMMKernel<float, float, SIDE, SIDE, 16, 2, 2, false, false, true, true>;

// One threadgroup computes c = a b, where a is 32 × 64 and b is 64 × 32.
extern "C" int multiply(const float *a, const float *b, float *c) {
    static const float *left, *right;
    static float *result, left_panel[Gemm::tgp_mem_size_a], right_panel[Gemm::tgp_mem_size_b];
    static mlx::steel::GEMMParams sizes = {
        .M = SIDE, .N = SIDE, .K = 64, .lda = 64, .ldb = SIDE, .ldd = SIDE,
        .tiles_n = 1, .tiles_m = 1, .gemm_k_iterations_aligned = 4};
    left = a, right = b, result = c;
    standin::Workgroup first = {};
    return standin::run("MLX's GEMM", nullptr, &first, THREADS, true, [] {
        unsigned own = standin::current;
        Gemm::run(left, right, result, &sizes, left_panel, right_panel, own % standin::SIMD,
                  own / standin::SIMD, {}, {own});
    });
}
