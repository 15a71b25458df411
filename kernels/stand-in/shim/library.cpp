// Loads a library of compiled kernels, and finds its `__shared__` variables.
#include <dlfcn.h>
#include <link.h>

#include <fstream>
#include <map>
#include <sstream>

#include "elf_file.h"
#include "launch.h"
#include "text.h"

namespace stand_in {
namespace {

auto& kernels = *new std::map<std::string, LoadedKernel>;
std::vector<Span>* variables_of_loading_library;

// They are the zeroed statics of functions, which device code has no other use for. A section of their
// own would be simpler, but g++ 12 ignores that attribute in templates.
std::vector<Span> find_shared_variables(const link_map& library) {
    std::ostringstream file;
    file << std::ifstream(library.l_name, std::ios::binary).rdbuf();
    std::string bytes = file.str();
    Elf elf{bytes.data()};
    Elf64_Shdr symbols = elf.section(elf.find_section(".symtab"));
    unsigned zeroed = elf.find_section(".bss");
    if (!symbols.sh_size) give_up(text("%s has been stripped of its symbols", library.l_name));

    std::vector<Span> variables;
    for (size_t offset = 0; offset < symbols.sh_size; offset += sizeof(Elf64_Sym)) {
        auto symbol = read_at<Elf64_Sym>(elf.bytes, symbols.sh_offset + offset);
        if (symbol.st_shndx == zeroed && elf.string(symbols.sh_link, symbol.st_name).starts_with("_ZZ"))
            variables.push_back(
                {reinterpret_cast<unsigned char*>(library.l_addr + symbol.st_value), symbol.st_size});
    }
    return variables;
}

}  // namespace

bool register_kernel(const Kernel& kernel) {
    if (!kernels.emplace(kernel.name, LoadedKernel{kernel, variables_of_loading_library}).second)
        give_up(text("two kernels are named %s", kernel.name));
    return true;
}

void load_kernels(const std::string& library_path) {
    variables_of_loading_library = new std::vector<Span>;
    void* handle = dlopen(library_path.c_str(), RTLD_NOW);
    link_map* library;
    if (!handle || dlinfo(handle, RTLD_DI_LINKMAP, &library)) give_up(dlerror());
    *variables_of_loading_library = find_shared_variables(*library);
}

const LoadedKernel* find_kernel(const std::string& name) {
    auto found = kernels.find(name);
    return found == kernels.end() ? nullptr : &found->second;
}

}  // namespace stand_in
