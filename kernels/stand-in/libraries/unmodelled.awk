# Turns `nm -D` of a real library into assembly that gives each function a weak, aborting definition.
BEGIN { print ".section .note.GNU-stack, \"\", @progbits\n.text" }
$2 == "T" {
    sub(/@.*/, "", $3)
    print ".weak " $3 "\n.type " $3 ", @function\n" $3 ":"
    print "lea 1f(%rip), %rdi\njmp stand_in_unmodelled\n1: .asciz \"" $3 "\""
}
