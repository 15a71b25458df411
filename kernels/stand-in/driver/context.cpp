// Contexts, and the queue of work that each holds.
#include <fcntl.h>
#include <unistd.h>

#include "driver.h"

using namespace stand_in;

namespace {

// A real queue is finite too.
constexpr size_t MAX_QUEUED_TASKS = 1024;
constexpr uint64_t MAX_QUEUED_BYTES = 256 << 20;

std::vector<Context>* contexts;
thread_local Context* current;

void require_initialised() { REQUIRE(contexts, NOT_INITIALIZED, "cuInit has not succeeded"); }

}  // namespace

std::mutex stand_in::driver_lock;

Context& stand_in::device_context(CUdevice device) {
    require_initialised();
    REQUIRE(size_t(device) < contexts->size(), INVALID_DEVICE, "there is no device %d", device);
    return (*contexts)[device];
}

Context& stand_in::current_context() {
    require_initialised();
    REQUIRE(current, INVALID_CONTEXT, "this thread has no current context");
    REQUIRE(current->references, CONTEXT_IS_DESTROYED, "the current context has been released");
    current->require_health();
    return *current;
}

void Context::submit(std::function<void()> task, uint64_t held_bytes) {
    queue.push_back(std::move(task));
    queued_bytes += held_bytes;
    if (queue.size() > MAX_QUEUED_TASKS || queued_bytes > MAX_QUEUED_BYTES) finish();
}

void Context::submit_launch(const std::string& name, std::function<void()> task) {
    if (launches++ == settings.launches_before_failure)
        return submit([this] { fail(CUDA_ERROR_LAUNCH_FAILED, "failed, as STAND_IN_FAIL_AFTER asks"); });
    switch (stand_in::settings().sabotage(name)) {
        case Sabotage::None: return submit(std::move(task));
        case Sabotage::Wrong: return;
        case Sabotage::Hang: return submit([this] { hung = true; });
        case Sabotage::Fault:
            return submit([this, name] {
                fail(CUDA_ERROR_ILLEGAL_ADDRESS, name + " faulted, as STAND_IN_FAULT asks");
            });
    }
}

void Context::finish(uint64_t tasks) {
    for (; finished_tasks < tasks && !failure && !hung; ++finished_tasks) {
        queue.front()();
        queue.pop_front();
    }
    if (queue.empty()) queued_bytes = 0;
    if (hung) {
        // Other devices carry on.
        driver_lock.unlock();
        for (;;) pause();
    }
    require_health();
}

void Context::fail(CUresult error, const std::string& cause) {
    failure = error;
    report(text("device %d: %s", device, cause.c_str()));
    log(text("fault %d", error));
}

void Context::require_health() const {
    if (failure) throw Refusal{failure, ""};
}

void Context::log(const std::string& event) const {
    const std::string& path = stand_in::settings().log;
    if (path.empty()) return;
    static const int file = open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
    // One write a line, so that processes can share the file.
    std::string line = text("%d %d %s\n", getpid(), device, event.c_str());
    if (write(file, line.data(), line.size()) < 0) give_up("cannot write to " + path);
}

CUresult cuInit(unsigned flags) {
    return entry_point([&] {
        REQUIRE(!flags, INVALID_VALUE, "the flags must be 0");
        if (settings().devices.empty()) throw Refusal{CUDA_ERROR_NO_DEVICE, ""};
        if (contexts) return;
        contexts = new std::vector<Context>;
        for (const DeviceSettings& device : settings().devices)
            contexts->push_back({int(contexts->size()), device});
    });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
    return entry_point([&] {
        *context = &device_context(device);
        ++(*context)->references;
    });
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
    return entry_point([&] {
        Context& context = device_context(device);
        REQUIRE(context.references, INVALID_CONTEXT, "the context is not retained");
        if (!--context.references) context.finish();
    });
}

CUresult cuCtxGetCurrent(CUcontext* context) {
    return entry_point([&] {
        require_initialised();
        *context = current;
    });
}

CUresult cuCtxSetCurrent(CUcontext context) {
    return entry_point([&] {
        require_initialised();
        bool known = !context;
        for (Context& candidate : *contexts) known |= context == &candidate && candidate.references;
        REQUIRE(known, INVALID_CONTEXT, "%p is not a retained context", static_cast<void*>(context));
        current = context;
    });
}

CUresult cuCtxSetFlags(unsigned) {
    return entry_point([] { current_context(); });
}

CUresult cuCtxSynchronize() {
    return entry_point([] {
        current_context().log("wait context");
        current_context().finish();
    });
}
