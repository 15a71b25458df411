#include <sys/mman.h>

#include "block.h"
#include "text.h"

namespace stand_in {
namespace {

constexpr size_t CAPACITY = 256 << 10;
constexpr size_t GUARD_BYTES = 1 << 20;
constexpr size_t ALIGNMENT = 16;

Span dynamic;
const std::vector<Span>* variables;

unsigned char* fenced_area() {
    void* fence = mmap(nullptr, CAPACITY + 2 * GUARD_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    unsigned char* area = static_cast<unsigned char*>(fence) + GUARD_BYTES;
    if (mprotect(area, CAPACITY, PROT_READ | PROT_WRITE)) give_up("no room for shared memory");
    forbid_access(area, CAPACITY);
    return area;
}

}  // namespace

void prepare_shared_memory(const Launch& launch) {
    static unsigned char* const area = fenced_area();
    auto rounded = [](size_t bytes) { return (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT; };
    forbid_access(dynamic.start, rounded(dynamic.bytes));
    // It ends at the guard pages, so that most overruns fault without the sanitizer too.
    dynamic = {area + CAPACITY - rounded(launch.dynamic_shared_bytes), launch.dynamic_shared_bytes};
    allow_access(dynamic.start, dynamic.bytes);
    position.dynamic_shared = dynamic.start;
    variables = launch.kernel->shared_variables;
}

void poison_shared_memory() {
    memset(dynamic.start, POISON, dynamic.bytes);
    for (Span variable : *variables) memset(variable.start, POISON, variable.bytes);
}

bool in_shared_memory(const void* address, size_t bytes) {
    if (dynamic.holds(address, bytes)) return true;
    for (Span variable : *variables)
        if (variable.holds(address, bytes)) return true;
    return false;
}

void check_shared_chunk(const char* instruction, const void* address, Site site) {
    if (uintptr_t(address) % sizeof(Chunk))
        fault(Fault::Misaligned,
              text("%s at %s: misaligned address %p", instruction, describe(site).c_str(), address));
    if (!in_shared_memory(address, sizeof(Chunk)))
        fault(Fault::IllegalAddress,
              text("%s at %s: %p is outside shared memory", instruction, describe(site).c_str(), address));
}

}  // namespace stand_in
