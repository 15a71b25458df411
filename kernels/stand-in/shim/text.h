#pragma once

#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <string>

namespace stand_in {

__attribute__((format(printf, 1, 2))) inline std::string text(const char* format, ...) {
    char buffer[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(buffer, sizeof buffer, format, arguments);
    va_end(arguments);
    return buffer;
}

inline void report(const std::string& message) { fprintf(stderr, "stand-in: %s\n", message.c_str()); }

/// For a stand-in that is set up wrongly, which no test should take for a device's error.
[[noreturn]] inline void give_up(const std::string& message) {
    report(message);
    abort();
}

}  // namespace stand_in
