// candle's statically linked kernels announce themselves before `main`. None of them is launched.
extern "C" {

void** __cudaRegisterFatBinary(void*) {
    static void* only_handle;
    return &only_handle;
}

void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
void __cudaRegisterFunction(void**, ...) {}
void __cudaRegisterVar(void**, ...) {}

}
