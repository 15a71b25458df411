// candle makes a generator for every device. Nothing draws from it.
#include <curand.h>

curandStatus_t curandCreateGenerator(curandGenerator_t* generator, curandRngType_t) {
    static char only_generator;
    *generator = reinterpret_cast<curandGenerator_t>(&only_generator);
    return CURAND_STATUS_SUCCESS;
}

curandStatus_t curandDestroyGenerator(curandGenerator_t) { return CURAND_STATUS_SUCCESS; }

curandStatus_t curandSetStream(curandGenerator_t, cudaStream_t) { return CURAND_STATUS_SUCCESS; }

curandStatus_t curandSetPseudoRandomGeneratorSeed(curandGenerator_t, unsigned long long) {
    return CURAND_STATUS_SUCCESS;
}
