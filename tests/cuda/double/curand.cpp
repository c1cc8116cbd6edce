// The calls with which candle sets up a generator. Gavel never draws from it.

#include <curand.h>

#include "double.h"

struct curandGenerator_st {};

static curandStatus_t state(curandGenerator_t generator) {
    if (!generator) return CURAND_STATUS_NOT_INITIALIZED;
    return gpu::context_state() ? CURAND_STATUS_PREEXISTING_FAILURE : CURAND_STATUS_SUCCESS;
}

curandStatus_t curandCreateGenerator(curandGenerator_t* generator, curandRngType_t) {
    *generator = new curandGenerator_st;
    return state(*generator);
}

curandStatus_t curandDestroyGenerator(curandGenerator_t generator) {
    const curandStatus_t status = state(generator);
    delete generator;
    return status;
}

curandStatus_t curandSetPseudoRandomGeneratorSeed(curandGenerator_t generator, unsigned long long) {
    return state(generator);
}

curandStatus_t curandSetStream(curandGenerator_t generator, cudaStream_t) { return state(generator); }
