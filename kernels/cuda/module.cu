// Every kernel of the CUDA backend. Each takes one struct, which src/cuda/ mirrors field for field.

#include "attention_plain.cuh"
#include "attention_tensor.cuh"
#include "dequantize.cuh"
#include "gated_delta_net.cuh"
#include "matmul.cuh"
#include "matmul_tensor.cuh"
#include "moe.cuh"
#include "rope.cuh"
#include "rowwise.cuh"
#include "sampling.cuh"
