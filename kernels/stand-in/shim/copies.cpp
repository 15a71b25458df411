// cp.async at its worst: the old contents go at once, and the new arrive at the last moment allowed.
#include "block.h"
#include "text.h"

namespace stand_in {
namespace {

struct Copy {
    void* destination;
    Chunk data;
    unsigned group;
};

struct {
    std::vector<Copy> copies;
    unsigned committed_groups;
} in_flight[MAX_BLOCK_THREADS];

}  // namespace

void check_copy_addresses(const void* shared, const void* global, Site site) {
    check_shared_chunk("cp.async", shared, site);
    if (uintptr_t(global) % sizeof(Chunk))
        fault(Fault::Misaligned,
              text("cp.async at %s: misaligned source %p", describe(site).c_str(), global));
    if (on_fibre_stack(global) || in_shared_memory(global, 1))
        fault(Fault::IllegalAddress, "cp.async at " + describe(site) + ": the source is not global memory");
}

void start_copy(void* shared, Chunk data) {
    auto& [copies, committed_groups] = in_flight[running->rank];
    copies.push_back({shared, data, committed_groups});
    memset(shared, POISON, sizeof data);
}

void commit_copies() { ++in_flight[running->rank].committed_groups; }

void wait_copies(unsigned pending_groups) {
    auto& [copies, committed_groups] = in_flight[running->rank];
    auto copy = copies.begin();
    for (; copy != copies.end() && copy->group + pending_groups < committed_groups; ++copy)
        *static_cast<Chunk*>(copy->destination) = copy->data;
    copies.erase(copies.begin(), copy);
}

void forget_copies() { in_flight[running->rank].copies.clear(); }

}  // namespace stand_in
