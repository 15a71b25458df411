// Every kernel of the CUDA backend. Each takes one struct, which src/cuda/ mirrors field for field.

#include "attention_plain.cuh"
#include "attention_tensor.cuh"
#include "delta.cuh"
#include "experts.cuh"
#include "heads.cuh"
#include "products.cuh"
#include "rowwise.cuh"
#include "sampling.cuh"
#include "widening.cuh"
