// The device, its context and its stream. Work waits in a queue until something has to wait for it.

#include <setjmp.h>
#include <signal.h>
#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <deque>
#include <memory>
#include <optional>

#include "double.h"

using Time = std::chrono::steady_clock::time_point;

struct CUctx_st {
    int users;
    CUresult fault;
};

struct CUevent_st {
    bool keeps_time, is_recorded;
    std::shared_ptr<std::optional<Time>> reached;
};

namespace gpu {
namespace {

constexpr int64_t CONTEXT_BYTES = 300 << 20;
// A real driver also makes the host wait at about this depth.
constexpr size_t QUEUE_DEPTH = 1024;

bool is_initialized;
CUctx_st primary;
thread_local CUctx_st* current;
thread_local bool is_working;
std::deque<std::function<void()>> queue;
sigjmp_buf after_trap;
struct sigaction earlier_handler;

std::string hex(uint64_t address) {
    char text[20];
    snprintf(text, sizeof(text), "%#lx", address);
    return text;
}

void on_segmentation_fault(int, siginfo_t* info, void*) {
    const auto address = reinterpret_cast<uint64_t>(info->si_addr);
    if (is_working) {
        if (open_memory(address)) return;
        trap("a kernel touched " + hex(address) + ", which is freed or was never allocated");
    }
    if (is_device_address(address)) report_violation("the host touched device memory at " + hex(address));
    sigaction(SIGSEGV, &earlier_handler, nullptr);
}

void run_queue() {
    is_working = true;
    if (sigsetjmp(after_trap, true) == 0)
        for (; !queue.empty() && !primary.fault; queue.pop_front()) queue.front()();
    is_working = false;
    queue.clear();
    close_memory();
}

CUresult device_state(CUdevice device) {
    if (!is_initialized) return CUDA_ERROR_NOT_INITIALIZED;
    return device == 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

}  // namespace

CUresult context_state() {
    REQUIRE(device_state(0));
    if (current && current->users > 0) return current->fault;
    return current ? CUDA_ERROR_CONTEXT_IS_DESTROYED : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult stream_state(CUstream stream) {
    static const pthread_t owner = pthread_self();
    if (owner != pthread_self()) report_violation("a second thread used the device, and so a second stream");
    REQUIRE(context_state());
    const bool exists = !stream || stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD;
    return exists ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
}

void enqueue(std::function<void()> work) {
    if (queue.size() >= QUEUE_DEPTH) run_queue();
    queue.push_back(std::move(work));
}

CUresult synchronize() {
    run_queue();
    return primary.fault;
}

Fault count_launch() {
    if (card().fault == NO_FAULT || card().launches_before_fault-- > 0) return NO_FAULT;
    const auto fault = static_cast<Fault>(card().fault);
    if (fault == PRODUCT_NOT_SUPPORTED) return fault;
    card().fault = NO_FAULT;
    if (fault == OUT_OF_MEMORY) refuse_all_memory();
    // A GPU runs behind the host, so any later call can be the first to hear of an earlier kernel's fault.
    if (fault == ILLEGAL_ADDRESS) primary.fault = CUDA_ERROR_ILLEGAL_ADDRESS;
    if (fault == ENDLESS_KERNEL)
        enqueue([] {
            for (;;) pause();
        });
    return fault;
}

void trap(const std::string& reason) {
    report_violation(reason);
    primary.fault = CUDA_ERROR_ILLEGAL_ADDRESS;
    siglongjmp(after_trap, 1);
}

}  // namespace gpu

using namespace gpu;

CUresult cuDriverGetVersion(int* version) {
    *version = card().driver_version;
    return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char** text) {
    *text = error == CUDA_ERROR_OUT_OF_MEMORY     ? "out of memory"
            : error == CUDA_ERROR_ILLEGAL_ADDRESS ? "an illegal memory access was encountered"
                                                  : "refused by the test double";
    return CUDA_SUCCESS;
}

CUresult cuInit(unsigned flags) {
    if (flags != 0) return CUDA_ERROR_INVALID_VALUE;
    if (!is_initialized) {
        struct sigaction action = {};
        action.sa_sigaction = on_segmentation_fault;
        action.sa_flags = SA_SIGINFO;
        sigaction(SIGSEGV, &action, &earlier_handler);
    }
    is_initialized = true;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
    *count = 1;
    return device_state(0);
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
    *device = ordinal;
    return device_state(ordinal);
}

CUresult cuDeviceGetName(char* name, int length, CUdevice device) {
    snprintf(name, length, "Test double");
    return device_state(device);
}

CUresult cuDeviceTotalMem(size_t* bytes, CUdevice device) {
    *bytes = card().total_bytes;
    return device_state(device);
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
    switch (attribute) {
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = 8; break;
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = 6; break;
        case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED: *value = 1; break;
        default: return CUDA_ERROR_NOT_SUPPORTED;
    }
    return device_state(device);
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
    REQUIRE(device_state(device));
    if (primary.users == 0) {
        if (!hold_card()) return CUDA_ERROR_DEVICE_UNAVAILABLE;
        if (!take_bytes(CONTEXT_BYTES)) {
            release_card();
            return CUDA_ERROR_OUT_OF_MEMORY;
        }
    }
    primary.users++;
    *context = &primary;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
    REQUIRE(device_state(device));
    if (primary.users == 0) return CUDA_ERROR_INVALID_CONTEXT;
    if (--primary.users == 0) release_card();
    return primary.fault;
}

// There is only the primary context, which is released and not destroyed.
CUresult cuCtxDestroy(CUcontext) { return CUDA_ERROR_INVALID_CONTEXT; }

CUresult cuCtxGetCurrent(CUcontext* context) {
    *context = current;
    return device_state(0);
}

CUresult cuCtxSetCurrent(CUcontext context) {
    if (context && context != &primary) return CUDA_ERROR_INVALID_CONTEXT;
    current = context;
    return device_state(0);
}

CUresult cuStreamSynchronize(CUstream stream) {
    REQUIRE(stream_state(stream));
    REQUIRE(synchronize());
    after_synchronize();
    return CUDA_SUCCESS;
}

// There are only the default streams, which cannot be destroyed.
CUresult cuStreamDestroy(CUstream) { return CUDA_ERROR_INVALID_HANDLE; }

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
    *status = CU_STREAM_CAPTURE_STATUS_NONE;
    return stream_state(stream);
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
    return event ? stream_state(stream) : CUDA_ERROR_INVALID_HANDLE;
}

CUresult cuEventCreate(CUevent* event, unsigned flags) {
    REQUIRE(context_state());
    *event = new CUevent_st{!(flags & CU_EVENT_DISABLE_TIMING), false, nullptr};
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) {
    delete event;
    return context_state();
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
    REQUIRE(stream_state(stream));
    event->is_recorded = true;
    event->reached = std::make_shared<std::optional<Time>>();
    enqueue([reached = event->reached] { *reached = std::chrono::steady_clock::now(); });
    return CUDA_SUCCESS;
}

CUresult cuEventSynchronize(CUevent) {
    REQUIRE(context_state());
    return synchronize();
}

// The double has only the functions of CUDA 12.2, so a backend that imports a later one does not load.
#undef cuEventElapsedTime
extern "C" CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
    REQUIRE(context_state());
    for (const CUevent event : {start, end}) {
        if (!event->keeps_time || !event->is_recorded) return CUDA_ERROR_INVALID_HANDLE;
        if (!*event->reached) return CUDA_ERROR_NOT_READY;
    }
    *milliseconds = std::chrono::duration<float, std::milli>(**end->reached - **start->reached).count();
    return CUDA_SUCCESS;
}
