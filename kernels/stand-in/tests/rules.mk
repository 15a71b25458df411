# `make check`: one uninstrumented program, run against each build as the Rust binary is.
CHECK := $(OUT)/check
TEST_KERNELS := $(filter-out image,$(basename $(notdir $(wildcard tests/*.cu))))

$(OBJECTS)/tests/%.o: OPTIMISE := -O0
$(CHECK)/tests: $(patsubst %.cpp,$(OBJECTS)/%.o,$(wildcard tests/*.cpp)) \
    $(foreach name,cuda cublas cudart,$(OUT)/fast/$(SONAME_$(name)))
	@mkdir -p $(@D)
	$(CXX) $^ -o $@

$(CHECK)/routed_ptx.cuh: $(KERNELS)/ptx/ptx.cuh $(MODULE_OUT)/kernels-folder
$(CHECK)/routed_mmq_mma.cuh: $(CANDLE_KERNELS)/src/mmq_gguf/mmq_mma.cuh
$(CHECK)/routed_%.cuh: tests/route_assembly.sed $(SETTINGS)
	@mkdir -p $(@D)
	sed -zE -f $< $(filter %.cuh,$^) > $@

FATBIN := $(TOOLKIT)/bin/nvcc -fatbin -gencode arch=compute_90,code=compute_90
$(CHECK)/image.fatbin: tests/image.cu $(SETTINGS)
	@mkdir -p $(@D)
	$(FATBIN) -gencode arch=compute_80,code=sm_80 -gencode arch=compute_90,code=sm_90 --no-compress $< -o $@
$(CHECK)/compressed.fatbin: tests/image.cu $(SETTINGS)
	@mkdir -p $(@D)
	$(FATBIN) -Xfatbin -compress-all $< -o $@

define test_build
$(OBJECTS)/tests/our_assembly-$1.o: $(CHECK)/routed_ptx.cuh
$(OBJECTS)/tests/candle_tiles-$1.o: $(CHECK)/routed_mmq_mma.cuh
$(OBJECTS)/tests/%-$1.o: tests/%.cu $(SETTINGS)
	@mkdir -p $$(@D)
	$(CXX) $(DEVICE) $(DEVICE_$1) $(WARNINGS) -Icandle/include -isystem $(CHECK) -c $$< -o $$@
$(CHECK)/$1.so: $(TEST_KERNELS:%=$(OBJECTS)/tests/%-$1.o)
	$(CXX) $(DEVICE_$1) -shared $$^ -o $$@
endef
$(foreach build,fast sanitised,$(eval $(call test_build,$(build))))

check: $(call libraries,fast) $(call libraries,sanitised) \
    $(addprefix $(CHECK)/,tests fast.so sanitised.so image.fatbin compressed.fatbin)
	cd $(CHECK) && LD_LIBRARY_PATH=../fast STAND_IN_KERNELS=./fast.so ./tests
	cd $(CHECK) && LD_LIBRARY_PATH=../sanitised STAND_IN_KERNELS=./sanitised.so ASAN_OPTIONS=detect_leaks=0 \
	    LD_PRELOAD=$(shell $(CXX) -print-file-name=libasan.so) ./tests
