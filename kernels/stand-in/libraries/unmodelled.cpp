#include "text.h"

extern "C" __attribute__((visibility("hidden"))) void stand_in_unmodelled(const char* function) {
    stand_in::give_up(stand_in::text("%s is not modelled", function));
}
