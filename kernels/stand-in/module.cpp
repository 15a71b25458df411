#include <ptx.cuh>

// Otherwise the `__shared__` variables of inline functions are weak, and AddressSanitizer skips those.
namespace {
#include <module.cu>
}
