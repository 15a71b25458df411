// Executes a line of inline PTX on the shim, with its operands in the manual's order.
#pragma once

#include <ptx.cuh>
#include <string>
#include <vector>

struct AssemblyOperand {
    void* place;
    size_t size;

    template <class T> T get() const {
        T value{};
        if (size != sizeof value) stand_in::fail_assertion("the operand has the instruction's width", {});
        memcpy(&value, place, size);
        return value;
    }

    template <class T> void set(T value) const { memcpy(place, &value, sizeof get<T>()); }

    /// A 32-bit address is relative to the shared window, and a 64-bit one is generic.
    void* address() const { return size == 4 ? dynamic_shared() + get<unsigned>() : get<void*>(); }
};

inline size_t __cvta_generic_to_shared(const void* pointer) {
    return static_cast<const unsigned char*>(pointer) - dynamic_shared();
}

inline size_t __cvta_generic_to_global(const void* pointer) { return size_t(pointer); }

inline void execute(const std::string& line, const AssemblyOperand* numbered) {
    std::string name = line.substr(0, line.find_first_of(" ;"));
    std::vector<AssemblyOperand> at;
    for (size_t sign = line.find('%'); sign != line.npos; sign = line.find('%', sign + 1))
        at.push_back(numbered[atoi(&line[sign + 1])]);
    auto word = [&](unsigned index) { return at[index].get<unsigned>(); };
    auto real = [&](unsigned index) { return at[index].get<float>(); };
    auto is_load = [&](std::string stem) { return name == stem + ".b16" || name == stem + ".shared.b16"; };

    if (name == "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32") {  // d, a, b, c
        float sums[4] = {real(10), real(11), real(12), real(13)};
        mma_bf16(sums, {word(4), word(5), word(6), word(7)}, word(8), word(9));
        for (unsigned i = 0; i < 4; ++i) at[i].set(sums[i]);
    } else if (bool transposed = is_load("ldmatrix.sync.aligned.m8n8.x4.trans");
               transposed || is_load("ldmatrix.sync.aligned.m8n8.x4")) {  // r, [p]
        unsigned registers[4];
        stand_in::load_matrices(registers, at[4].address(), transposed, {});
        for (unsigned i = 0; i < 4; ++i) at[i].set(registers[i]);
    } else if (name == "cp.async.cg.shared.global" && line.find("], 16, %") != line.npos &&
               (word(2) == 0 || word(2) == 16)) {  // [dst], [src], cp-size, src-size
        copy_async(at[0].address(), at[1].address(), word(2));
    } else if (name == "cp.async.commit_group") {
        commit_copies();
    } else if (name == "cp.async.wait_group") {
        stand_in::wait_copies(word(0));
    } else if (name == "ex2.approx.ftz.f32") {
        at[0].set(fast_exp2(real(1)));
    } else if (name == "cvt.rn.bf16x2.f32") {  // d, a, b, with a in the upper half
        at[0].set(unsigned{stand_in::to_bf16(real(1))} << 16 | stand_in::to_bf16(real(2)));
    } else {
        stand_in::fail_assertion(("the shim models " + line).c_str(), {});
    }
}

template <class... Operands> void interpret(const char* line, Operands&&... operands) {
    AssemblyOperand numbered[] = {{(void*)&operands, sizeof operands}..., {}};
    execute(line, numbered);
}
