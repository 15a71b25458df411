// Stacks, and the switch between them.
#pragma once

#include <cstddef>

#include "sanitizer.h"

extern "C" __attribute__((visibility("hidden"))) void stand_in_switch_stack(void** save, void* resume);

namespace stand_in {

struct Fibre {
    void* stack_pointer = nullptr;
    const void* bottom = nullptr;
    size_t size = 0;
};

/// Fibre `index` of a block's worth, which will begin at `entry`. What ran on it before is forgotten.
Fibre fresh_fibre(unsigned index, void (*entry)());

bool on_fibre_stack(const void* address);

/// The first call of a fibre's entry function.
void enter_fibre();

void switch_sanitised(Fibre& from, Fibre& to);

inline void switch_fibre(Fibre& from, Fibre& to) {
    if (sanitised()) switch_sanitised(from, to);
    else stand_in_switch_stack(&from.stack_pointer, to.stack_pointer);
}

}  // namespace stand_in
