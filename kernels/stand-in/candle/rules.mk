# candle's own kernels, compiled from its sources where they lie.
CANDLE_SOURCES := affine binary cast fill indexing reduce unary
CANDLE := -include prelude.h -Icandle/include -isystem $(CANDLE_KERNELS)/src $(DEVICE) -fno-weak -w
# Left out: the other number formats, and the operations that only candle-nn launches.
CANDLE_UNUSED := _(f8|f16|f64|u8|i16|i32|i64)(_|$$)|^(rope|layernorm|rmsnorm|softmax)

$(OBJECTS)/candle/%.cu: $(CANDLE_KERNELS)/src/%.cu candle/rules.mk $(SETTINGS)
	@mkdir -p $(@D)
	$(CXX) $(CANDLE) -MF /dev/null -E -P $< -o $@.expanded
	echo '#include "$(abspath $<)"' > $@
	tr -s '\n ' '  ' < $@.expanded | grep -oP 'extern "C" inline void \K\w+' | grep -vE '$(CANDLE_UNUSED)' | \
	    sed 's/.*/STAND_IN_REGISTER(&, stand_in::MAX_BLOCK_THREADS)/' >> $@
	rm $@.expanded

define candle_build
$(OBJECTS)/candle/%-$1.o: $(OBJECTS)/candle/%.cu
	$(CXX) $(CANDLE) $(DEVICE_$1) -O1 -c $$< -o $$@
$(OUT)/$1/candle.so: $(CANDLE_SOURCES:%=$(OBJECTS)/candle/%-$1.o)
	@mkdir -p $$(@D)
	$(CXX) $(DEVICE_$1) -shared $$^ -o $$@
endef
$(foreach build,fast sanitised,$(eval $(call candle_build,$(build))))
