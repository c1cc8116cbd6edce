// The instructions that only a GPU can run, one to a function. All need compute capability 8.0 at most.
//
// In the layouts below, lane 4g + t of a warp holds the pair of columns 2t and 2t + 1 of row g.
#pragma once

#include <stdint.h>

#ifdef BF16
#define NARROW "bf16"
#else
#define NARROW "f16"
#endif

#define INLINE __device__ __forceinline__
#define KERNEL(name, threads, Arguments) \
    extern "C" __global__ void __launch_bounds__(threads) name(const Arguments arguments)
// Checked by the shim only.
#define EXPECT(condition)

INLINE void* dynamic_shared_memory(size_t) {
    extern __shared__ uint4 memory[];
    return memory;
}

INLINE float shuffle_xor(float value, int lanes) { return __shfl_xor_sync(0xffffffff, value, lanes); }

INLINE float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

INLINE float fast_reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// Two values rounded to 16 bits, in memory order.
INLINE uint32_t pack(float low, float high) {
    uint32_t pair;
    asm("cvt.rn." NARROW "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

INLINE float2 unpack_pair(uint32_t bits) {
#ifdef BF16
    return {__uint_as_float(bits << 16), __uint_as_float(bits & 0xffff0000)};
#else
    float2 pair;
    asm("{.reg .f16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high;}"
        : "=f"(pair.x), "=f"(pair.y)
        : "r"(bits));
    return pair;
#endif
}

INLINE uint32_t shared_address(const void* pointer) { return (uint32_t)__cvta_generic_to_shared(pointer); }

// Starts to copy 16 aligned bytes. They have arrived once this thread has called `await_copies`.
INLINE void start_copy(void* shared, const void* global) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
                 :
                 : "r"(shared_address(shared)), "l"(__cvta_generic_to_global(global))
                 : "memory");
}

INLINE void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Four 8×8 tiles of 16-bit values from shared memory. Lane 8i + r points at row r of tile i.
INLINE void load_tiles(uint32_t (&tiles)[4], const void* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(tiles[0]), "=r"(tiles[1]), "=r"(tiles[2]), "=r"(tiles[3])
                 : "r"(shared_address(row))
                 : "memory");
}

INLINE void load_transposed_tiles(uint32_t (&tiles)[4], const void* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(tiles[0]), "=r"(tiles[1]), "=r"(tiles[2]), "=r"(tiles[3])
                 : "r"(shared_address(row))
                 : "memory");
}

// sum (16×8, f32) += a (16×16) · bᵀ (b is 8×16), on tensor cores.
//
// `a` is its top left, bottom left, top right and bottom right tiles, and `b` its left and right ones.
// `sum` is a pair of row g and then a pair of row g + 8.
INLINE void multiply_tiles(float (&sum)[4], const uint32_t (&a)[4], uint32_t b_left, uint32_t b_right) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." NARROW "." NARROW
                 ".f32 "
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_left), "r"(b_right));
}
