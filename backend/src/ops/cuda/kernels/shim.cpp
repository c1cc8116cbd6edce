// Runs the kernels' own source on the host, for tests: `hardware.cuh` and CUDA's built-ins, in plain C++.
//
// A block's threads are coroutines. A warp runs as far ahead of the others as barriers allow, copies land
// only when awaited, and every other block runs backwards, so a missing barrier gives wrong results. A
// failed EXPECT, or a barrier that some thread never reaches, fails the launch.

#include <math.h>
#include <setjmp.h>
#include <stdint.h>
#include <string.h>
#include <ucontext.h>

#include <algorithm>
#include <functional>
#include <memory>
#include <vector>

using std::max;
using std::min;

struct uint3 {
    unsigned x, y, z;
};
struct float2 {
    float x, y;
};
struct alignas(16) uint4 {
    uint32_t x, y, z, w;
};
struct alignas(16) float4 {
    float x, y, z, w;
};

static uint3 threadIdx, blockIdx, gridDim;

namespace shim {

constexpr int MOST_THREADS = 256, STACK_BYTES = 64 << 10;

// What a thread shows to the rest of its warp.
struct Offer {
    float value;
    const uint16_t* row;
};

struct Thread {
    jmp_buf resume;
    std::unique_ptr<char[]> stack;
    bool done;
    unsigned block_barriers, warp_barriers;
    std::vector<std::pair<void*, const void*>> copies;
};

static Thread threads[MOST_THREADS];
// Two sets take turns, so that one barrier is enough for an exchange.
static Offer offers[2][MOST_THREADS];
// Between launches, this many threads wait for the next kernel.
static unsigned started_count;
static unsigned thread_count, block_arrivals, warp_arrivals[MOST_THREADS / 32];
static std::vector<uint4> shared_memory;
static std::function<void()> kernel;
static jmp_buf scheduler;
static const char* failure;

// `swapcontext` makes a system call each time, so contexts only start the threads.
static void __attribute__((noinline)) jump(jmp_buf from, jmp_buf to) {
    if (!_setjmp(from)) _longjmp(to, 1);
}

static Thread& current() { return threads[threadIdx.x]; }

static void yield() { jump(current().resume, scheduler); }

[[noreturn]] static void fail(const char* reason) {
    failure = reason;
    _longjmp(scheduler, 1);
}

static void __attribute__((noinline)) start(Thread& thread) {
    if (!thread.stack) thread.stack.reset(new char[STACK_BYTES]);
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {thread.stack.get(), 0, STACK_BYTES};
    void (*body)() = [] {
        for (;;) {
            yield();
            kernel();
            if (!current().copies.empty()) fail("a thread ended with copies under way");
            current().done = true;
        }
    };
    makecontext(&context, body, 0);
    if (!_setjmp(scheduler)) setcontext(&context);
}

static bool can_run(unsigned index) {
    const Thread& thread = threads[index];
    return !thread.done && block_arrivals >= thread.block_barriers * thread_count &&
           warp_arrivals[index / 32] >= thread.warp_barriers * 32;
}

// Whether any of its threads could run.
static bool run_warp(unsigned warp, bool backwards) {
    bool ran = false;
    for (unsigned turn = 0, idle = 0; idle < 32 && !failure; turn++) {
        threadIdx.x = 32 * warp + (backwards ? ~turn : turn) % 32;
        idle = can_run(threadIdx.x) ? 0 : idle + 1;
        if (idle == 0) jump(scheduler, current().resume);
        ran |= idle == 0;
    }
    return ran;
}

static void run_block(bool backwards) {
    std::fill(shared_memory.begin(), shared_memory.end(), uint4{~0u, ~0u, ~0u, ~0u});
    block_arrivals = 0;
    for (unsigned index = 0; index < thread_count; index++) {
        Thread& thread = threads[index];
        thread.done = false;
        thread.block_barriers = thread.warp_barriers = warp_arrivals[index / 32] = 0;
        thread.copies.clear();
    }
    const unsigned warps = thread_count / 32;
    for (bool ran = true; ran;) {
        ran = false;
        for (unsigned warp = 0; warp < warps; warp++)
            ran |= run_warp(backwards ? warps - 1 - warp : warp, backwards);
    }
    const bool all_done =
        std::all_of(threads, threads + thread_count, [](Thread& thread) { return thread.done; });
    if (!failure && !all_done) failure = "some threads wait at a barrier that others never reach";
}

// Gives the offers of this thread's warp, by lane.
static const Offer* exchange(Offer offer) {
    Offer* set = offers[current().warp_barriers++ % 2];
    set[threadIdx.x] = offer;
    warp_arrivals[threadIdx.x / 32]++;
    yield();
    return set + threadIdx.x / 32 * 32;
}

struct Launch {
    uint3 grid;
    unsigned threads, shared_bytes;
};

// Gives null, or why the launch failed.
template <typename Arguments>
const char* run(void (*body)(Arguments), unsigned threads_wanted, const Launch& launch, const void* arguments,
                size_t size) {
    if (size != sizeof(Arguments)) return "the arguments have the wrong size";
    if (launch.threads != threads_wanted) return "the block has the wrong size";
    if (launch.shared_bytes > 99 << 10) return "some GPUs do not have that much shared memory";
    gridDim = launch.grid;
    const unsigned blocks = gridDim.x * gridDim.y * gridDim.z;
    if (blocks == 0 || max(gridDim.y, gridDim.z) > 65535) return "a GPU would refuse the grid";
    thread_count = launch.threads;
    shared_memory.resize(launch.shared_bytes / sizeof(uint4));
    kernel = [=] { body(*(const Arguments*)arguments); };
    failure = nullptr;
    for (threadIdx.x = started_count; threadIdx.x < thread_count; threadIdx.x++) start(current());
    for (unsigned block = blocks; block-- > 0 && !failure;) {
        blockIdx = {block % gridDim.x, block / gridDim.x % gridDim.y, block / gridDim.x / gridDim.y};
        run_block(block % 2);
    }
    started_count = failure ? 0 : max(started_count, thread_count);
    return failure;
}

}  // namespace shim

#define INLINE inline
#define __shared__ static
#define EXPECT(condition) ((condition) ? (void)0 : shim::fail("expected " #condition))
#define EXPORT extern "C" __attribute__((visibility("default")))
#define KERNEL(name, threads, Arguments)                                                       \
    static void name##_body(Arguments);                                                        \
    EXPORT const char* run_##name(const shim::Launch* launch, const void* data, size_t size) { \
        return shim::run(name##_body, threads, *launch, data, size);                           \
    }                                                                                          \
    static void name##_body(const Arguments arguments)

static void __syncthreads() {
    shim::current().block_barriers++;
    shim::block_arrivals++;
    shim::yield();
}

static void __syncwarp() { shim::exchange({}); }

template <typename To, typename From>
static To bit_cast(From from) {
    To to;
    memcpy(&to, &from, sizeof(To));
    return to;
}

static float __uint_as_float(uint32_t bits) { return bit_cast<float>(bits); }

// To the nearest, and at a tie to the even one.
static uint32_t drop_bits(uint32_t bits, int count) {
    return (bits + (1 << (count - 1)) - 1 + (bits >> count & 1)) >> count;
}

#ifdef BF16
static float from_narrow(uint16_t bits) { return bit_cast<float>((uint32_t)bits << 16); }

static uint32_t to_narrow(float x) { return isnan(x) ? 0x7fff : drop_bits(bit_cast<uint32_t>(x), 16); }
#else
// The exponents' biases differ by 112.
static float decode(uint16_t bits) {
    const uint32_t size = bits & 0x7fff;
    const float finite = size < 0x400 ? size * 0x1p-24f : bit_cast<float>((size << 13) + (112 << 23));
    return (bits >> 15 ? -1 : 1) * (size < 0x7c00 ? finite : size == 0x7c00 ? INFINITY : NAN);
}

static const std::vector<float> DECODED = [] {
    std::vector<float> values;
    for (uint32_t bits = 0; bits <= UINT16_MAX; bits++) values.push_back(decode(bits));
    return values;
}();

static float from_narrow(uint16_t bits) { return DECODED[bits]; }

static uint32_t to_narrow(float x) {
    const uint32_t sign = signbit(x) ? 0x8000 : 0;
    if (isnan(x)) return 0x7fff;
    if (fabsf(x) < 0x1p-14f) return sign | (uint32_t)rintf(fabsf(x) * 0x1p24f);
    return sign | min(drop_bits(bit_cast<uint32_t>(fabsf(x)) - (112 << 23), 13), 0x7c00u);
}
#endif

// Newer C libraries declare one of their own.
#define rsqrtf(x) (1 / sqrtf(x))

static void* dynamic_shared_memory(size_t bytes) {
    EXPECT(bytes == shim::shared_memory.size() * sizeof(uint4));
    return shim::shared_memory.data();
}

static float shuffle_xor(float value, int lanes) {
    return shim::exchange({value, nullptr})[threadIdx.x % 32 ^ lanes].value;
}

static float fast_exp2(float x) { return exp2f(x); }

static float fast_reciprocal(float x) { return 1 / x; }

static uint32_t pack(float low, float high) { return to_narrow(low) | to_narrow(high) << 16; }

static float2 unpack_pair(uint32_t bits) { return {from_narrow(bits), from_narrow(bits >> 16)}; }

static void start_copy(void* shared, const void* global) {
    EXPECT((uintptr_t)shared % 16 == 0 && (uintptr_t)global % 16 == 0);
    // It may land at any time, so what was there is already gone.
    memset(shared, 0xff, 16);
    shim::current().copies.emplace_back(shared, global);
}

static void await_copies() {
    for (auto [to, from] : shim::current().copies) memcpy(to, from, 16);
    shim::current().copies.clear();
}

static void load_tiles(uint32_t (&tiles)[4], const void* row, bool transposed = false) {
    EXPECT((uintptr_t)row % 16 == 0);
    const shim::Offer* lanes = shim::exchange({0, (const uint16_t*)row});
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    for (int tile = 0; tile < 4; tile++) {
        const shim::Offer* rows = lanes + 8 * tile;
        const auto cell = [&](int column) -> uint32_t {
            return transposed ? rows[column].row[g] : rows[g].row[column];
        };
        tiles[tile] = cell(2 * t) | cell(2 * t + 1) << 16;
    }
}

static void load_transposed_tiles(uint32_t (&tiles)[4], const void* row) { load_tiles(tiles, row, true); }

static void multiply_tiles(float (&sum)[4], const uint32_t (&a)[4], uint32_t b_left, uint32_t b_right) {
    // By warp, in two sets as the offers are.
    static struct {
        float a[16][16], b[8][16];
    } shown[2][shim::MOST_THREADS / 32];
    auto& whole = shown[shim::current().warp_barriers % 2][threadIdx.x / 32];
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    const auto show = [](float* place, uint32_t pair) { *(float2*)place = unpack_pair(pair); };
    for (int tile = 0; tile < 4; tile++) show(&whole.a[g + tile % 2 * 8][2 * t + tile / 2 * 8], a[tile]);
    show(&whole.b[g][2 * t], b_left);
    show(&whole.b[g][2 * t + 8], b_right);
    __syncwarp();
    float sums[4] = {sum[0], sum[1], sum[2], sum[3]};
    for (int k = 0; k < 16; k++) {
#pragma GCC unroll 4
        for (int i = 0; i < 4; i++) sums[i] += whole.a[g + i / 2 * 8][k] * whole.b[2 * t + i % 2][k];
    }
    std::copy(sums, sums + 4, sum);
}

#include "all.cu"
