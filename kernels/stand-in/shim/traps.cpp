// Turns a signal raised by a kernel into a fault of that launch.
#include <dlfcn.h>
#include <signal.h>
#include <ucontext.h>

#include "block.h"
#include "text.h"

namespace stand_in {
namespace {

struct sigaction earlier_actions[NSIG];
thread_local bool guarded __attribute__((tls_model("initial-exec")));
siginfo_t trap;
char* trapped_instruction;

std::string describe_code(char* instruction) {
    if (sanitised()) {
        char place[512];
        // It expects a return address, and steps back from it.
        __sanitizer_symbolize_pc(instruction + 1, "%s:%l", place, sizeof place);
        return place;
    }
    Dl_info library;
    if (!dladdr(instruction, &library)) return text("%p", instruction);
    return text("%s+%#tx", library.dli_fname, instruction - static_cast<char*>(library.dli_fbase));
}

void raise_fault() {
    std::string place = describe_code(trapped_instruction);
    if (trap.si_signo == SIGFPE) fault(Fault::IllegalInstruction, "integer division by zero at " + place);
    // The processor gives no address for a misaligned vector or a pointer made of poison.
    if (trap.si_code == SI_KERNEL) fault(Fault::IllegalAddress, "misaligned or wild address at " + place);
    fault(Fault::IllegalAddress, text("illegal address %p at %s", trap.si_addr, place.c_str()));
}

void on_signal(int signal, siginfo_t* information, void* context) {
    if (!guarded) {
        // The instruction runs again, and traps into the handler that was there before.
        sigaction(signal, &earlier_actions[signal], nullptr);
        return;
    }
    // Leave by returning, so that the signal mask is restored, but into `raise_fault`, on the emptied stack.
    greg_t* registers = static_cast<ucontext_t*>(context)->uc_mcontext.gregs;
    const Fibre& fibre = *running->fibre;
    trap = *information;
    trapped_instruction = reinterpret_cast<char*>(registers[REG_RIP]);
    allow_access(fibre.bottom, fibre.size);
    registers[REG_RSP] = greg_t(fibre.bottom) + fibre.size - sizeof(void*);
    registers[REG_RIP] = greg_t(raise_fault);
}

bool install_handlers() {
    struct sigaction action = {};
    action.sa_sigaction = on_signal;
    action.sa_flags = SA_SIGINFO | SA_ONSTACK;
    for (int signal : {SIGSEGV, SIGFPE}) sigaction(signal, &action, &earlier_actions[signal]);
    return true;
}

}  // namespace

TrapGuard::TrapGuard() {
    [[maybe_unused]] static const bool installed = install_handlers();
    guarded = true;
}

TrapGuard::~TrapGuard() { guarded = false; }

}  // namespace stand_in
