// nvcc makes a real fatbin of this, for the driver to read. The kernel that runs is the one in kernels.cu.
extern "C" __global__ void poke(unsigned* out) {
    __shared__ unsigned words[1000];
    words[threadIdx.x] = *out;
    __syncthreads();
    *out = words[*out];
}
