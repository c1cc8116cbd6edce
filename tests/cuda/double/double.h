// A test double of the CUDA driver and cuBLAS: one GPU, with one stream, that computes on the host.
//
// It follows NVIDIA's documentation, and refuses what that says the driver refuses. What a real GPU might let
// pass, such as a read of freed memory, it writes to the file `violations`.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <functional>
#include <string>

namespace gpu {

enum Fault : int64_t { NO_FAULT, OUT_OF_MEMORY, ILLEGAL_ADDRESS, ENDLESS_KERNEL, PRODUCT_NOT_SUPPORTED };

struct Holder {
    int64_t pid, bytes, tensor_bytes;
};

// The file `card` in the folder $CUDA_DOUBLE, which every process maps. `card.py` mirrors it and says what each is.
struct Card {
    int64_t total_bytes, driver_version, pool_step_bytes, neighbour_bytes, cublas_kernel_bytes, needs_synchronize;
    int64_t fault, launches_before_fault;
    int64_t most_holders, peak_bytes, refusals, copies_to_host;
    Holder holders[16];
};

// card.cpp
Card& card();
void report_violation(const std::string& text);
bool hold_card();
void release_card();
Holder& holder();
int64_t free_bytes();
// Both count memory for this process. Taking fails if the card does not have it.
bool take_bytes(int64_t bytes);
void return_bytes(int64_t bytes);

// stream.cpp
// What every call that needs a context starts with: success, or why it must fail.
CUresult context_state();
CUresult stream_state(CUstream stream);
void enqueue(std::function<void()> work);
CUresult synchronize();
// Counts a kernel or a product, and gives the injected fault if its time has come.
Fault count_launch();
// Ends the work in hand, and spoils the context as a GPU's illegal access does.
[[noreturn]] void trap(const std::string& reason);

// memory.cpp
bool is_device_address(uint64_t address);
// Whether these bytes lie in one allocation, at this place in the stream.
bool is_allocated(uint64_t address, size_t bytes);
// Lets the work in hand reach the allocation around `address`, if there is one, until `close_memory`.
bool open_memory(uint64_t address);
void close_memory();
void refuse_all_memory();
void after_synchronize();

}  // namespace gpu

#define REQUIRE(state) \
    if (const CUresult result = (state)) return result
