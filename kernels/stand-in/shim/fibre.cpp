#include "fibre.h"

#include <sys/mman.h>

#include "shim.h"
#include "text.h"

// Saves only what the System V ABI has a callee keep; swapcontext would add a system call.
asm(R"(
    .pushsection .text
    .globl stand_in_switch_stack
    .hidden stand_in_switch_stack
    .p2align 4
stand_in_switch_stack:
    .irp register, rbp, rbx, r12, r13, r14, r15
    push %\register
    .endr
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    .irp register, r15, r14, r13, r12, rbx, rbp
    pop %\register
    .endr
    ret
    .popsection
)");

namespace stand_in {
namespace {

constexpr size_t SAVED_REGISTERS = 6;
constexpr size_t GUARD_BYTES = 64 << 10;
constexpr size_t SLOT_BYTES = 260 << 10;
constexpr size_t ALL_BYTES = SLOT_BYTES * MAX_BLOCK_THREADS;

char* const stacks = static_cast<char*>(
    mmap(nullptr, ALL_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
Fibre* just_left;

}  // namespace

Fibre fresh_fibre(unsigned index, void (*entry)()) {
    char* bottom = stacks + index * SLOT_BYTES + GUARD_BYTES;
    size_t size = SLOT_BYTES - GUARD_BYTES;
    if (mprotect(bottom, size, PROT_READ | PROT_WRITE)) give_up("no memory for a thread's stack");
    allow_access(bottom, size);
    // Staggered, or the frames of a warp's lanes would compete for the same cache sets.
    void** top = reinterpret_cast<void**>(bottom + size - index % WARP_LANES * 320);
    *--top = nullptr;
    *--top = reinterpret_cast<void*>(entry);
    return {top - SAVED_REGISTERS, bottom, size};
}

bool on_fibre_stack(const void* address) { return uintptr_t(address) - uintptr_t(stacks) < ALL_BYTES; }

// This is also how the bounds of the host thread's stack become known.
void enter_fibre() {
    if (sanitised()) __sanitizer_finish_switch_fiber(nullptr, &just_left->bottom, &just_left->size);
}

void switch_sanitised(Fibre& from, Fibre& to) {
    void* fake_stack;
    just_left = &from;
    __sanitizer_start_switch_fiber(&fake_stack, to.bottom, to.size);
    stand_in_switch_stack(&from.stack_pointer, to.stack_pointer);
    __sanitizer_finish_switch_fiber(fake_stack, &just_left->bottom, &just_left->size);
}

}  // namespace stand_in
