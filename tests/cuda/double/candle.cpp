// candle's kernels, from the crate's own source. None of these threads waits for another, so they run in turn.
//
// Its reductions do wait, in blocks larger than `shim.cpp` can run, so those are written out here.

#include <math.h>
#include <stdint.h>

#include <algorithm>
#include <cassert>
#include <cmath>
#include <map>
#include <tuple>

#include "kernel.h"
#include "numbers.h"

static gpu::Dimensions threadIdx, blockIdx, blockDim, gridDim;

#define __CUDA_ARCH__ 800
#define __CUDACC_VER_MAJOR__ 13
#define __CUDACC_VER_MINOR__ 0
#define __host__
#define __device__
#define __forceinline__ inline
#define __shared__
// Only the kernels that are listed below are then compiled.
#define __global__ inline

using std::max;
using std::min;
using __half = Half;
using __nv_bfloat16 = BrainFloat;

struct alignas(16) float4 {
    float x, y, z, w;
};
struct __nv_bfloat162 {
    BrainFloat x, y;
};

inline __nv_bfloat162 __hadd2(__nv_bfloat162 a, __nv_bfloat162 b) { return {a.x + b.x, a.y + b.y}; }
inline __nv_bfloat162 __hmul2(__nv_bfloat162 a, __nv_bfloat162 b) { return {a.x * b.x, a.y * b.y}; }
inline float __hmax_nan(float a, float b) { return isnan(a) || a > b ? a : b; }
inline float __hmin_nan(float a, float b) { return isnan(a) || a < b ? a : b; }
inline void operator+=(Half& sum, Half x) { sum = sum + x; }
inline void operator+=(BrainFloat& sum, BrainFloat x) { sum = sum + x; }
inline double normcdf(double x) { return erfc(-x * M_SQRT1_2) / 2; }
#define normcdff normcdf
#define __half2float float
#define __bfloat162float float
#define __float2half Half
#define __float2bfloat16 BrainFloat
#define __float2bfloat16_rn BrainFloat
#define __hisnan(x) isnan(float(x))
#define __habs fabsf
#define hcos cosf
#define hsin sinf
#define hexp expf
#define hlog logf
#define hsqrt sqrtf

// The source names these, but none of the listed kernels uses them.
struct __nv_fp8_e4m3 {
    uint8_t __x;
    __nv_fp8_e4m3(float);
    operator float() const;
};
enum { __NV_E4M3 };
Half __nv_cvt_fp8_to_halfraw(uint8_t, int);
int atomicCAS(...), atomicMin(...), atomicMax(...), __half_as_ushort(...), __ushort_as_half(...), __uint_as_float(...),
    __float_as_uint(...), __int_as_float(...), __float_as_int(...), __longlong_as_double(...),
    __double_as_longlong(...);
void __syncthreads();

// This is those of its files that need no barrier, as the Makefile joins them.
#include "candle_sources.cu"

namespace gpu {
namespace {

template <typename T>
T parameter(const Launch& launch, size_t index) {
    T value;
    memcpy(&value, launch.parameters[index].data(), sizeof(T));
    return value;
}

template <typename... Parameters, size_t... INDICES>
const char* run(void (*body)(Parameters...), const Launch& launch, std::index_sequence<INDICES...>) {
    if (launch.parameters.size() != sizeof...(Parameters) ||
        ((launch.parameters[INDICES].size() != sizeof(Parameters)) || ...))
        return "the PTX and the source have different parameters";
    gridDim = launch.grid;
    blockDim = launch.block;
    if (gridDim.y * gridDim.z * blockDim.y * blockDim.z != 1) return "it has more than one dimension";
    const std::tuple values = {parameter<Parameters>(launch, INDICES)...};
    for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++)
        for (threadIdx.x = 0; threadIdx.x < blockDim.x; threadIdx.x++) body(std::get<INDICES>(values)...);
    return nullptr;
}

template <typename... Parameters>
Kernel kernel(void (*body)(Parameters...)) {
    return [body](const Launch& launch) { return run(body, launch, std::index_sequence_for<Parameters...>{}); };
}

enum Reduction { SUM, MAXIMUM, MINIMUM };

template <typename T>
float reduce(Reduction reduction, size_t first, size_t end, size_t rank, const size_t* layout, const T* from) {
    float result = reduction == SUM ? 0 : reduction == MAXIMUM ? -INFINITY : INFINITY;
    for (size_t index = first; index < end; index++) {
        const float value = from[get_strided_index(index, rank, layout, layout + rank)];
        result = reduction == SUM ? result + value : reduction == MAXIMUM ? fmaxf(result, value) : fminf(result, value);
    }
    return result;
}

template <Reduction REDUCTION, typename T = float>
void reduce_by_block(size_t inputs, size_t run, size_t rank, const size_t* layout, const T* from, T* to) {
    const size_t first = blockIdx.x * run;
    if (threadIdx.x == 0) to[blockIdx.x] = reduce(REDUCTION, first, min(first + run, inputs), rank, layout, from);
}

void sum_by_thread(size_t outputs, size_t run, size_t rank, const size_t* layout, const float* from, float* to) {
    const size_t index = blockIdx.x * blockDim.x + threadIdx.x;
    if (index < outputs) to[index] = reduce(SUM, index * run, (index + 1) * run, rank, layout, from);
}

}  // namespace

Kernel candles_kernel(const std::string& name) {
    if (name == "fast_sum_f32") return kernel(reduce_by_block<SUM>);
    if (name == "fast_max_f32") return kernel(reduce_by_block<MAXIMUM>);
    if (name == "fast_max_f16") return kernel(reduce_by_block<MAXIMUM, Half>);
    if (name == "fast_max_bf16") return kernel(reduce_by_block<MAXIMUM, BrainFloat>);
    if (name == "fast_min_f32") return kernel(reduce_by_block<MINIMUM>);
    if (name == "fast_sum_small_f32") return kernel(sum_by_thread);
#define KERNEL(body) \
    if (name == #body) return kernel(body);
#include "candle_kernels.inc"
    return nullptr;
}

}  // namespace gpu
