// AddressSanitizer's interface, null unless its runtime is in the process. Only kernels are
// instrumented, so one build of everything else serves with and without it.
#pragma once

#include <sanitizer/asan_interface.h>

#pragma weak __asan_get_shadow_mapping
#pragma weak __asan_poison_memory_region
#pragma weak __asan_unpoison_memory_region
#pragma weak __sanitizer_finish_switch_fiber
#pragma weak __sanitizer_start_switch_fiber
#pragma weak __sanitizer_symbolize_pc

namespace stand_in {

inline bool sanitised() { return __asan_poison_memory_region != nullptr; }

inline void forbid_access(const void* start, size_t bytes) {
    if (sanitised()) __asan_poison_memory_region(start, bytes);
}

inline void allow_access(const void* start, size_t bytes) {
    if (sanitised()) __asan_unpoison_memory_region(start, bytes);
}

}  // namespace stand_in
