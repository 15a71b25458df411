# Rewrites each `asm` statement of a header as a call of `interpret`, with the operands in order.
s/[:[:space:]]*"memory"//g
s/[:,[:space:]]+"[=+]?[rlfnh]"\(/, (/g
s/\basm( volatile)?\(/interpret(/g
s/#include "[^"]*"//g
