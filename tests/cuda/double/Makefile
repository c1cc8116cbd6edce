# Builds the double into OUT. TOOLKIT is the CUDA toolkit's headers, and CANDLE the source of candle's kernels.
HERE := $(dir $(abspath $(lastword $(MAKEFILE_LIST))))
KERNELS := $(HERE)../../../backend/src/ops/cuda/kernels
# A fortified `longjmp` refuses to move between stacks.
COMPILE := $(CXX) -std=c++20 -fPIC -fno-strict-aliasing -U_FORTIFY_SOURCE
STRICT := $(COMPILE) -Wall -Werror -isystem $(TOOLKIT)
# Much of the kernels' time is otherwise spent calling `fmaf`.
VECTORS := $(if $(shell grep -lw fma /proc/cpuinfo),-mfma)
SOURCES := affine binary cast fill indexing ternary unary

all: $(addprefix $(OUT)/,gavel-f16.so gavel-bf16.so libcuda.so.1 libcublas.so.13 libcurand.so.10)

$(OUT)/gavel-%.so: $(wildcard $(KERNELS)/*)
	$(COMPILE) -O3 $(VECTORS) -shared -fvisibility=hidden $(if $(filter bf16,$*),-DBF16) $(KERNELS)/shim.cpp -o $@

$(OUT)/libcuda.so.1: $(addprefix $(OUT)/,candle.o card.o memory.o modules.o stream.o)
	$(CXX) -shared -Wl,-soname,$(@F),-Bsymbolic-functions,-rpath,'$$ORIGIN',--no-undefined $^ -ldl -o $@

$(OUT)/libcublas.so.13: $(OUT)/cublas.o $(OUT)/libcuda.so.1
	$(CXX) -shared -Wl,-soname,$(@F),--default-symver $^ -o $@

$(OUT)/libcurand.so.10: $(OUT)/curand.o $(OUT)/libcuda.so.1
	$(CXX) -shared -Wl,-soname,$(@F),--default-symver $^ -o $@

$(OUT)/cublas.o: OPTIMISE := -O3
$(OUT)/%.o: $(HERE)%.cpp $(wildcard $(HERE)*.h)
	$(STRICT) -O1 $(OPTIMISE) -c $< -o $@

$(OUT)/candle.o: $(HERE)candle.cpp $(HERE)kernel.h $(HERE)numbers.h $(OUT)/candle_kernels.inc
	$(COMPILE) -O1 -w -fvisibility-inlines-hidden -I$(OUT) -c $< -o $@

# candle's headers have no guards, so each is taken once, and `candle.cpp` supplies what the toolkit's would.
$(OUT)/candle_sources.cu: $(addprefix $(CANDLE)/,compatibility.cuh cuda_utils.cuh binary_op_macros.cuh $(SOURCES:=.cu))
	sed '/^ *#include/d' $^ >$@

# Every kernel for the types that Gavel has.
$(OUT)/candle_kernels.inc: $(OUT)/candle_sources.cu $(HERE)Makefile
	$(CXX) -E -P -w -x c++ -D__CUDA_ARCH__=800 $< | grep -oP '__global__\s+void \K\w+' | \
		grep -vE 'f64|i64|i32|i16|f8|fp8' | sed 's/.*/KERNEL(&)/' >$@
