// Modules and launches. The PTX is not run, but it says which kernels exist, and what they take.

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <fstream>
#include <map>
#include <sstream>

#include "double.h"
#include "kernel.h"

struct CUfunc_st {
    std::string name;
    std::vector<size_t> parameter_bytes;
    unsigned most_threads = 1024, most_shared_bytes = 48 << 10;
    gpu::Kernel kernel;
};

struct CUmod_st {
    std::string ptx;
    std::map<std::string, CUfunc_st> functions;
};

namespace gpu {
namespace {

// That of compute capability 8.6, which has the least.
constexpr int OPT_IN_SHARED_BYTES = 99 << 10;
constexpr unsigned ARCHITECTURE = 86;

// The number that follows `label`, or 0.
unsigned number_after(const std::string& text, const std::string& label) {
    const size_t at = text.find(label);
    return at == text.npos ? 0 : strtoul(&text[at + label.size()], nullptr, 10);
}

// A parameter is `.param .u64 name` or `.param .align 8 .b8 name[152]`.
CUfunc_st parse_entry(const std::string& name, const std::string& entry) {
    CUfunc_st function = {.name = name};
    std::istringstream lines(entry);
    for (std::string line; getline(lines, line);) {
        if (const size_t at = line.find(".param ."); at != line.npos) {
            const unsigned array_bytes = number_after(line, "[");
            function.parameter_bytes.push_back(array_bytes ? array_bytes : atoi(&line[at + strlen(".param .u")]) / 8);
        }
    }
    if (const unsigned threads = number_after(entry, ".maxntid ")) function.most_threads = threads;
    return function;
}

// Gavel's kernels come from the library that `shim.cpp` makes for each type, which lies beside this one.
Kernel gavels_kernel(const std::string& ptx, const std::string& name) {
    struct ShimLaunch {
        Dimensions grid;
        unsigned threads, shared_bytes;
    };
    void* library = dlopen(ptx.find(".bf16x2") == ptx.npos ? "gavel-f16.so" : "gavel-bf16.so", RTLD_NOW);
    void* symbol = library ? dlsym(library, ("run_" + name).c_str()) : nullptr;
    if (!symbol) return nullptr;
    const auto run = reinterpret_cast<const char* (*)(const ShimLaunch*, const void*, size_t)>(symbol);
    return [run](const Launch& launch) {
        if (launch.parameters.size() != 1 || launch.block.y * launch.block.z != 1) return "it has the wrong form";
        const ShimLaunch shape = {launch.grid, launch.block.x, launch.shared_bytes};
        return run(&shape, launch.parameters[0].data(), launch.parameters[0].size());
    };
}

// PTX does not say which parts of a parameter are pointers, but no size or float is likely to be a mapped address.
bool holds_host_address(const std::string& parameter) {
    static const uint64_t page = sysconf(_SC_PAGESIZE);
    for (size_t at = 0; at + sizeof(uint64_t) <= parameter.size(); at += sizeof(uint64_t)) {
        uint64_t word;
        memcpy(&word, &parameter[at], sizeof(word));
        unsigned char is_resident;
        const bool may_be_host = word >> 44 != 0 && !is_device_address(word);
        if (may_be_host && mincore(reinterpret_cast<void*>(word / page * page), 1, &is_resident) == 0) return true;
    }
    return false;
}

bool is_within(Dimensions size, Dimensions most) {
    return size.x && size.y && size.z && size.x <= most.x && size.y <= most.y && size.z <= most.z;
}

}  // namespace
}  // namespace gpu

using namespace gpu;

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
    REQUIRE(context_state());
    const std::string ptx = static_cast<const char*>(image);
    const unsigned target = number_after(ptx, "\n.target sm_"), major = number_after(ptx, ", release ");
    if (target == 0 || target > ARCHITECTURE) return CUDA_ERROR_INVALID_PTX;
    const unsigned minor = number_after(ptx, ", release " + std::to_string(major) + ".");
    if (1000 * major + 10 * minor > card().driver_version) return CUDA_ERROR_UNSUPPORTED_PTX_VERSION;
    *module = new CUmod_st{.ptx = ptx};
    return CUDA_SUCCESS;
}

CUresult cuModuleLoad(CUmodule* module, const char* path) {
    std::ostringstream text;
    if (!(text << std::ifstream(path).rdbuf())) return CUDA_ERROR_FILE_NOT_FOUND;
    return cuModuleLoadData(module, text.str().c_str());
}

CUresult cuModuleUnload(CUmodule module) {
    REQUIRE(context_state());
    REQUIRE(synchronize());
    delete module;
    return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
    REQUIRE(context_state());
    if (!module->functions.contains(name)) {
        const std::string& ptx = module->ptx;
        const size_t start = ptx.find(std::string(".entry ") + name + "(");
        if (start == ptx.npos) return CUDA_ERROR_NOT_FOUND;
        CUfunc_st found = parse_entry(name, ptx.substr(start, ptx.find('{', start) - start));
        const bool is_gavels = ptx.find(".entry delta_rule(") != ptx.npos;
        found.kernel = is_gavels ? gavels_kernel(ptx, name) : candles_kernel(name);
        if (!found.kernel) {
            report_violation(std::string("the double has no host form of the kernel ") + name);
            return CUDA_ERROR_NOT_SUPPORTED;
        }
        module->functions[name] = found;
    }
    *function = &module->functions[name];
    return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
    REQUIRE(context_state());
    if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return CUDA_ERROR_NOT_SUPPORTED;
    if (value < 0 || value > OPT_IN_SHARED_BYTES) return CUDA_ERROR_INVALID_VALUE;
    function->most_shared_bytes = value;
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream stream, void** parameters,
                        void** extra) {
    REQUIRE(stream_state(stream));
    Launch launch = {{grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared_bytes};
    const bool is_valid = is_within(launch.grid, {0x7fffffff, 65535, 65535}) &&
                          is_within(launch.block, {1024, 1024, 64}) &&
                          block_x * block_y * block_z <= function->most_threads &&
                          shared_bytes <= function->most_shared_bytes && parameters && !extra;
    if (!is_valid) {
        report_violation(function->name + " was launched with a grid, block or shared memory beyond its limits");
        return CUDA_ERROR_INVALID_VALUE;
    }
    for (const size_t bytes : function->parameter_bytes)
        launch.parameters.emplace_back(static_cast<const char*>(*parameters++), bytes);
    for (const std::string& parameter : launch.parameters)
        if (holds_host_address(parameter))
            enqueue([function] { trap(function->name + " was given the host's memory"); });
    count_launch();
    enqueue([function, launch = std::move(launch)] {
        if (const char* failure = function->kernel(launch)) trap(function->name + " failed: " + failure);
    });
    return CUDA_SUCCESS;
}
