// Every kernel, as one module. Each takes one struct, which the Rust file of the same name mirrors.
//
// The module is compiled twice: its 16-bit values are bf16 if BF16 is defined, and otherwise f16.

// The host shim has its own form of everything in this header.
#ifdef __CUDACC__
#include "hardware.cuh"
#endif

#include "attention.cuh"
#include "convolution.cuh"
#include "delta.cuh"
#include "rowwise.cuh"
#include "weights.cuh"
