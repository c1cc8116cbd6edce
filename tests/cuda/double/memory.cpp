// Device memory, its pools and copies.
//
// Each allocation has pages of its own, before a gap, and no address is used twice. They can be reached only while
// the stream works. So the host faults on any of it, and a kernel on what is freed or lies past an end.

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <vector>

#include "double.h"

struct CUmemPoolHandle_st {
    // A size of 0 is no limit.
    uint64_t size, release_threshold;
    uint64_t used, reserved, most_reserved;
};

namespace gpu {
namespace {

constexpr uint64_t ARENA_BYTES = 1ul << 42, ALIGNMENT = 256;
// New memory is NaN in every float type.
constexpr int POISON = 0xff;
const uint64_t PAGE = sysconf(_SC_PAGESIZE);

uint64_t round_up(uint64_t bytes, uint64_t step) { return (bytes + step - 1) / step * step; }

struct Block {
    uint64_t address, bytes;
    CUmemoryPool pool;

    uint64_t padded_bytes() const { return round_up(bytes, ALIGNMENT); }
    char* first_page() const { return reinterpret_cast<char*>(address / PAGE * PAGE); }
    uint64_t page_bytes() const { return round_up(bytes, PAGE); }
    void protect(int access) const { mprotect(first_page(), page_bytes(), access); }
};

using Blocks = std::map<uint64_t, Block>;
// As the host's calls leave them, and as the stream has them so far.
Blocks promised, present;
std::vector<uint64_t> opened;
CUmemPoolHandle_st default_pool;
CUmemoryPool current_pool = &default_pool;
bool refuses_all;
// With `needs_synchronize`, an allocation is refused until there has been one since it was first asked for.
enum { UNASKED, REFUSED, SYNCHRONIZED } scarcity;

void* reserve_pages(void* address, uint64_t bytes) {
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (address ? MAP_FIXED : 0);
    return mmap(address, bytes, PROT_NONE, flags, -1, 0);
}

const uint64_t arena = reinterpret_cast<uint64_t>(reserve_pages(nullptr, ARENA_BYTES));
uint64_t next_address = arena;

const Block* find(const Blocks& blocks, uint64_t address, size_t bytes) {
    const auto after = blocks.upper_bound(address);
    if (after == blocks.begin()) return nullptr;
    const Block& block = std::prev(after)->second;
    return address + bytes <= block.address + block.bytes ? &block : nullptr;
}

CUdeviceptr allocate(uint64_t bytes, CUmemoryPool pool) {
    next_address += PAGE + round_up(bytes, PAGE);
    const Block block = {next_address - round_up(bytes, ALIGNMENT), bytes, pool};
    promised[block.address] = block;
    enqueue([block] {
        present[block.address] = block;
        // Memory outside the pools is only ever held, and there is much of it.
        if (block.pool) memset(reinterpret_cast<void*>(block.address), POISON, block.padded_bytes());
    });
    return block.address;
}

CUresult release(CUdeviceptr address) {
    if (address == 0) return CUDA_SUCCESS;
    const auto entry = promised.extract(address);
    if (!entry) {
        report_violation("memory was freed that is not allocated");
        return CUDA_ERROR_INVALID_VALUE;
    }
    const Block block = entry.mapped();
    if (block.pool) {
        block.pool->used -= block.padded_bytes();
        holder().tensor_bytes -= block.padded_bytes();
    } else {
        return_bytes(block.bytes);
    }
    enqueue([block] {
        const auto* start = reinterpret_cast<const unsigned char*>(block.address);
        const auto is_poison = [](unsigned char byte) { return byte == POISON; };
        if (block.pool && !std::all_of(start + block.bytes, start + block.padded_bytes(), is_poison))
            trap("a kernel wrote past the end of an allocation");
        present.erase(block.address);
        reserve_pages(block.first_page(), block.page_bytes());
    });
    return CUDA_SUCCESS;
}

void trim(CUmemoryPool pool, uint64_t kept_bytes) {
    if (kept_bytes >= pool->reserved) return;
    const uint64_t needed = round_up(std::max(pool->used, kept_bytes), card().pool_step_bytes);
    const uint64_t reserved = std::min(pool->reserved, needed);
    return_bytes(pool->reserved - reserved);
    pool->reserved = reserved;
}

bool grow_for(CUmemoryPool pool, uint64_t bytes) {
    if (card().needs_synchronize && scarcity != SYNCHRONIZED) {
        scarcity = REFUSED;
        return false;
    }
    scarcity = UNASKED;
    const uint64_t reserved = std::max(pool->reserved, round_up(pool->used + bytes, card().pool_step_bytes));
    if (refuses_all || (pool->size != 0 && reserved > pool->size)) return false;
    if (reserved > pool->reserved && !take_bytes(reserved - pool->reserved)) return false;
    pool->reserved = reserved;
    pool->most_reserved = std::max(pool->most_reserved, reserved);
    return true;
}

CUresult range_state(CUdeviceptr address, size_t bytes) {
    if (bytes == 0 || find(promised, address, bytes)) return CUDA_SUCCESS;
    report_violation("a copy was given device memory that is not allocated");
    return CUDA_ERROR_INVALID_VALUE;
}

}  // namespace

bool is_device_address(uint64_t address) { return address - arena < ARENA_BYTES; }

bool is_allocated(uint64_t address, size_t bytes) { return find(present, address, bytes); }

bool open_memory(uint64_t address) {
    const Block* block = find(present, address, 1);
    // A library may read a few bytes around its range, within the page.
    if (!block) block = find(present, address / PAGE * PAGE + PAGE - ALIGNMENT, 1);
    if (!block) return false;
    block->protect(PROT_READ | PROT_WRITE);
    opened.push_back(block->address);
    return true;
}

void close_memory() {
    for (const uint64_t address : opened)
        if (const Block* block = find(present, address, 1)) block->protect(PROT_NONE);
    opened.clear();
}

void refuse_all_memory() { refuses_all = true; }

void after_synchronize() {
    if (scarcity == REFUSED) scarcity = SYNCHRONIZED;
    for (const CUmemoryPool pool : {&default_pool, current_pool}) trim(pool, pool->release_threshold);
}

}  // namespace gpu

using namespace gpu;

CUresult cuMemGetInfo(size_t* free, size_t* total) {
    REQUIRE(context_state());
    *free = free_bytes();
    *total = card().total_bytes;
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
    REQUIRE(context_state());
    if (bytes == 0) return CUDA_ERROR_INVALID_VALUE;
    if (refuses_all || !take_bytes(bytes)) return CUDA_ERROR_OUT_OF_MEMORY;
    *address = allocate(bytes, nullptr);
    return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address) {
    REQUIRE(context_state());
    REQUIRE(release(address));
    return synchronize();
}

CUresult cuMemAllocAsync(CUdeviceptr* address, size_t bytes, CUstream stream) {
    REQUIRE(stream_state(stream));
    *address = 0;
    if (bytes == 0) return CUDA_SUCCESS;
    const uint64_t padded = round_up(bytes, ALIGNMENT);
    if (!grow_for(current_pool, padded)) {
        card().refusals++;
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    current_pool->used += padded;
    holder().tensor_bytes += padded;
    *address = allocate(bytes, current_pool);
    return CUDA_SUCCESS;
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) {
    REQUIRE(stream_state(stream));
    return release(address);
}

CUresult cuMemPoolCreate(CUmemoryPool* pool, const CUmemPoolProps* properties) {
    REQUIRE(context_state());
    const auto is_zero = [](unsigned char byte) { return byte == 0; };
    const bool is_valid = properties->allocType == CU_MEM_ALLOCATION_TYPE_PINNED &&
                          properties->location.type == CU_MEM_LOCATION_TYPE_DEVICE && properties->location.id == 0 &&
                          properties->handleTypes == CU_MEM_HANDLE_TYPE_NONE && !properties->win32SecurityAttributes &&
                          std::all_of(std::begin(properties->reserved), std::end(properties->reserved), is_zero);
    if (!is_valid) return CUDA_ERROR_INVALID_VALUE;
    *pool = new CUmemPoolHandle_st{.size = properties->maxSize};
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetMemPool(CUmemoryPool* pool, CUdevice device) {
    *pool = current_pool;
    return device == 0 ? context_state() : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDeviceSetMemPool(CUdevice device, CUmemoryPool pool) {
    if (device != 0 || !pool) return CUDA_ERROR_INVALID_VALUE;
    current_pool = pool;
    return context_state();
}

CUresult cuMemPoolSetAttribute(CUmemoryPool pool, CUmemPool_attribute attribute, void* value) {
    if (attribute != CU_MEMPOOL_ATTR_RELEASE_THRESHOLD) return CUDA_ERROR_NOT_SUPPORTED;
    pool->release_threshold = *static_cast<cuuint64_t*>(value);
    return context_state();
}

CUresult cuMemPoolGetAttribute(CUmemoryPool pool, CUmemPool_attribute attribute, void* value) {
    REQUIRE(context_state());
    cuuint64_t& bytes = *static_cast<cuuint64_t*>(value);
    switch (attribute) {
        case CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT: bytes = pool->reserved; break;
        case CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH: bytes = pool->most_reserved; break;
        case CU_MEMPOOL_ATTR_USED_MEM_CURRENT: bytes = pool->used; break;
        default: return CUDA_ERROR_NOT_SUPPORTED;
    }
    return CUDA_SUCCESS;
}

CUresult cuMemPoolTrimTo(CUmemoryPool pool, size_t kept_bytes) {
    REQUIRE(context_state());
    trim(pool, kept_bytes);
    return CUDA_SUCCESS;
}

// The host's memory is pageable, so it is staged before the call returns.
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
    REQUIRE(stream_state(stream));
    REQUIRE(range_state(to, bytes));
    std::string staged(static_cast<const char*>(from), bytes);
    enqueue([to, staged = std::move(staged)] { memcpy(reinterpret_cast<void*>(to), staged.data(), staged.size()); });
    return CUDA_SUCCESS;
}

// A copy to pageable memory returns only when it is done.
CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
    REQUIRE(stream_state(stream));
    REQUIRE(range_state(from, bytes));
    card().copies_to_host++;
    enqueue([=] { memcpy(to, reinterpret_cast<void*>(from), bytes); });
    return synchronize();
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
    REQUIRE(stream_state(stream));
    REQUIRE(range_state(to, bytes));
    REQUIRE(range_state(from, bytes));
    if (to < from + bytes && from < to + bytes) report_violation("the two ends of a copy overlap");
    enqueue([=] { memmove(reinterpret_cast<void*>(to), reinterpret_cast<void*>(from), bytes); });
    return CUDA_SUCCESS;
}

CUresult cuMemcpyPeerAsync(CUdeviceptr to, CUcontext, CUdeviceptr from, CUcontext, size_t bytes, CUstream stream) {
    return cuMemcpyDtoDAsync(to, from, bytes, stream);
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t bytes, CUstream stream) {
    REQUIRE(stream_state(stream));
    REQUIRE(range_state(to, bytes));
    enqueue([=] { memset(reinterpret_cast<void*>(to), value, bytes); });
    return CUDA_SUCCESS;
}
