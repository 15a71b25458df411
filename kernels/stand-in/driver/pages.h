// The host memory behind allocations. Each is poisoned and has unmapped space on both sides, and no
// address is used twice, so a stale pointer always faults.
#pragma once

#include <cstdint>

namespace stand_in {

uint64_t map_allocation(uint64_t bytes);
void unmap_allocation(uint64_t start, uint64_t bytes);
/// Whether `address` is in the range from which allocations have been made.
bool in_allocated_range(uint64_t address);
/// Large runs of zeros cost nothing until they are touched.
void fill_bytes(uint64_t start, unsigned char value, uint64_t bytes);

}  // namespace stand_in
