#include "harness.h"

#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstring>
#include <fstream>
#include <map>
#include <sstream>

using stand_in::text;

namespace {

constexpr unsigned SECONDS_PER_TEST = 60;
constexpr size_t CAUSE_BYTES = 256;

std::map<std::string, void (*)()>& tests() {
    static std::map<std::string, void (*)()> all;
    return all;
}

int captured_stderr;
/// Shared with the test's process.
char* expected_death;

std::string reported() { return read_file(text("/proc/self/fd/%d", captured_stderr)); }

bool passes(void (*body)()) {
    *expected_death = 0;
    if (!fork()) {
        dup2(captured_stderr, STDERR_FILENO);
        alarm(SECONDS_PER_TEST);
        body();
        _exit(0);
    }
    int status;
    wait(&status);
    return *expected_death ? status && reported().find(expected_death) != std::string::npos : !status;
}

}  // namespace

bool add_test(const char* name, void (*body)()) { return tests().emplace(name, body).second; }

bool has_reported(const std::string& cause) {
    static size_t seen;
    std::string all = reported();
    bool found = all.find(cause, seen) != all.npos;
    seen = all.size();
    return found;
}

void expect_death(const char* cause) { snprintf(expected_death, CAUSE_BYTES, "%s", cause); }

std::string read_file(const std::string& path) {
    std::ostringstream contents;
    contents << std::ifstream(path, std::ios::binary).rdbuf();
    return contents.str();
}

Gpu::Gpu(int ordinal) {
    OK(cuInit(0));
    OK(cuDevicePrimaryCtxRetain(&context, ordinal));
    OK(cuCtxSetCurrent(context));
    OK(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
}

CUfunction Gpu::function(const std::string& name) const {
    CUmodule module;
    CUfunction function;
    OK(cuModuleLoadData(&module, (".target sm_80\n.entry " + name + "()").c_str()));
    OK(cuModuleGetFunction(&function, module, name.c_str()));
    return function;
}

CUresult Gpu::launch(CUfunction function, Shape shape, std::vector<const void*> arguments) const {
    return cuLaunchKernel(function, shape.blocks, 1, 1, shape.threads, 1, 1, shape.shared_bytes, stream,
                          const_cast<void**>(arguments.data()), nullptr);
}

int main() {
    rlimit no_core_files{};
    setrlimit(RLIMIT_CORE, &no_core_files);
    expected_death = static_cast<char*>(
        mmap(nullptr, CAUSE_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
    size_t passed = 0;
    for (const auto& [name, body] : tests()) {
        captured_stderr = memfd_create("stderr", 0);
        if (passes(body)) ++passed;
        else fprintf(stderr, "FAILED %s\n%s\n", name.c_str(), reported().c_str());
        close(captured_stderr);
    }
    printf("%s build: %zu of %zu tests passed\n", stand_in::sanitised() ? "sanitised" : "fast", passed,
           tests().size());
    return passed != tests().size();
}
