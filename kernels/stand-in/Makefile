# Builds the stand-in for CUDA's libraries, outside the checkout. README.md describes the variables.
ifeq ($(and $(OUT),$(TOOLKIT),$(CANDLE_KERNELS)),)
$(error set OUT, TOOLKIT and CANDLE_KERNELS)
endif
KERNELS ?= ../cuda
MODULE_OUT ?= $(OUT)
ARCH ?= -march=x86-64-v3

MAKEFLAGS += --no-builtin-rules
.DELETE_ON_ERROR:
.SECONDARY:
.PHONY: all fast sanitised check always
all: fast sanitised

CUDA_INCLUDE := $(patsubst %/cuda.h,%,$(firstword \
    $(wildcard $(TOOLKIT)/include/cuda.h $(TOOLKIT)/targets/x86_64-linux/include/cuda.h)))
real = $(or $(firstword $(wildcard $(foreach folder,lib lib64 lib/stubs lib64/stubs, \
    $(TOOLKIT)/$(folder)/lib$1.so))),$(error $(TOOLKIT) has no lib$1.so))
soname = $(shell objdump -p $(call real,$1) | awk '$$1 == "SONAME" { print $$2 }')

OBJECTS := $(OUT)/objects
COMMON := -std=c++20 -fPIC -g1 -MMD -MP $(ARCH) -fno-strict-aliasing -Iinclude
WARNINGS := -Wall -Wextra -Werror
HOST := $(COMMON) $(WARNINGS) -fno-semantic-interposition -fno-plt -Ishim -Idriver \
    -isystem $(CUDA_INCLUDE)
DEVICE := $(COMMON) -x c++ -include builtins.h -fno-exceptions -fno-plt -Wno-unknown-pragmas
DEVICE_fast := -O2
DEVICE_sanitised := -O1 -fno-omit-frame-pointer -fno-sanitize-recover=all \
    -fsanitize=address,alignment,bounds,shift-exponent,signed-integer-overflow,integer-divide-by-zero

# A file that changes when a variable does, since another folder's files may be older than the build.
define remember
$1: always
	@mkdir -p $$(@D); echo '$2' | cmp -s - $$@ || echo '$2' > $$@
endef
$(eval $(call remember,$(OBJECTS)/settings,$(abspath . $(TOOLKIT) $(CANDLE_KERNELS)) $(ARCH)))
$(eval $(call remember,$(MODULE_OUT)/kernels-folder,$(abspath $(KERNELS))))
SETTINGS := $(OBJECTS)/settings Makefile

# The libraries, the same in both builds.

OPTIMISE := -O1
$(OBJECTS)/shim/scheduler.o $(OBJECTS)/shim/copies.o $(OBJECTS)/shim/shared_memory.o: OPTIMISE := -O2
$(OBJECTS)/shim/warp.o $(OBJECTS)/libraries/gemm.o: OPTIMISE := -O3
$(OBJECTS)/%.o: %.cpp $(SETTINGS)
	@mkdir -p $(@D)
	$(CXX) $(HOST) $(OPTIMISE) -c $< -o $@

$(OBJECTS)/unmodelled-%.o: libraries/unmodelled.awk $(SETTINGS)
	nm -D --defined-only $(call real,$*) | awk -f $< | $(AS) -o $@

NAMES := cuda cublas cublasLt cudart curand nvrtc
$(foreach name,$(NAMES),$(eval SONAME_$(name) := $(call soname,$(name))))
DRIVER := $(OUT)/fast/$(SONAME_cuda)
PARTS_cuda := $(patsubst %.cpp,$(OBJECTS)/%.o,$(wildcard shim/*.cpp driver/*.cpp))
PARTS_cublas := $(OBJECTS)/libraries/cublas.o $(OBJECTS)/libraries/gemm.o $(DRIVER)
PARTS_cudart := $(OBJECTS)/libraries/cudart.o
PARTS_curand := $(OBJECTS)/libraries/curand.o

# All but the driver version their symbols with their soname.
define library
$(OUT)/fast/$(SONAME_$1): $(PARTS_$1) $(OBJECTS)/unmodelled-$1.o $(OBJECTS)/libraries/unmodelled.o
	@mkdir -p $$(@D)
	$(CXX) -shared -Wl,-z,defs,-Bsymbolic-functions,-soname,$$(@F) \
	    $(if $(filter cuda,$1),,-Xlinker --default-symver) $$^ -o $$@
$(OUT)/sanitised/$(SONAME_$1): | $(OUT)/fast/$(SONAME_$1)
	@mkdir -p $$(@D)
	ln -sf ../fast/$$(@F) $$@
endef
$(foreach name,$(NAMES),$(eval $(call library,$(name))))

# The kernels, once for each build.

$(MODULE_OUT)/%/kernels.so: module.cpp $(KERNELS)/module.cu $(MODULE_OUT)/kernels-folder $(SETTINGS)
	@mkdir -p $(@D)
	$(CXX) $(DEVICE) $(DEVICE_$*) $(WARNINGS) -I$(KERNELS) -shared $< -o $@

include candle/rules.mk

libraries = $(foreach name,$(NAMES),$(OUT)/$1/$(SONAME_$(name))) $(OUT)/$1/candle.so
fast: $(call libraries,fast) $(MODULE_OUT)/fast/kernels.so
sanitised: $(call libraries,sanitised) $(MODULE_OUT)/sanitised/kernels.so

include tests/rules.mk

-include $(wildcard $(OBJECTS)/*/*.d $(MODULE_OUT)/*/kernels.d)
