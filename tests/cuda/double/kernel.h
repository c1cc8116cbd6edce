// What stands in for a kernel's PTX: its source, compiled for the host.
#pragma once

#include <functional>
#include <string>
#include <vector>

namespace gpu {

struct Dimensions {
    unsigned x, y, z;
};

struct Launch {
    Dimensions grid, block;
    unsigned shared_bytes;
    // The bytes of each.
    std::vector<std::string> parameters;
};

// It gives null, or why it failed.
using Kernel = std::function<const char*(const Launch&)>;

// Empty if the double has none of this name.
Kernel candles_kernel(const std::string& name);

}  // namespace gpu
