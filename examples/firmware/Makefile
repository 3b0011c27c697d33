# Builds main.cc around the model.h in the current folder, and runs it. See docs/microcontrollers.md.
#
#   make -f THIS_FILE TFLM=path/to/tflite-micro              on an emulated Cortex-M4
#   make -f THIS_FILE TFLM=path/to/tflite-micro BOARD=host   on this machine
BOARD ?= cortex-m4
THIRD_PARTY ?= $(TFLM)/tensorflow/lite/micro/tools/make/downloads
CMSIS_NN ?= $(THIRD_PARTY)/cmsis_nn
BUILD ?= build
# How the names of the kernels' source files start. To list only those in use saves minutes.
KERNELS ?= *
OPTIMIZE ?= -O1

HERE := $(dir $(lastword $(MAKEFILE_LIST)))
OUT := $(BUILD)/$(BOARD)
LITE := $(TFLM)/tensorflow/lite
CPPFLAGS := $(OPTIMIZE) -ffunction-sections -fdata-sections -DCMSIS_NN -DTF_LITE_STATIC_MEMORY \
	-DTF_LITE_DISABLE_X86_NEON $(addprefix -isystem ,$(TFLM) $(CMSIS_NN) $(CMSIS_NN)/Include \
	$(addprefix $(THIRD_PARTY)/,flatbuffers/include gemmlowp ruy kissfft))
CXXFLAGS := -std=c++17 -fno-exceptions -fno-rtti -fno-threadsafe-statics
LDFLAGS := -Wl,--gc-sections
ifneq ($(BOARD),host)
CC := arm-none-eabi-gcc
CXX := arm-none-eabi-g++
AR := arm-none-eabi-ar
CPPFLAGS += -mthumb -mcpu=$(BOARD)
LDFLAGS := --specs=rdimon.specs -Wl,--section-start=.vectors=0 $(LDFLAGS),--undefined=vectors
EMULATOR := qemu-system-arm -M mps2-an386 -nographic -semihosting -nic none -kernel
endif

# The files that match some patterns, less tests, tools and float kernels.
UNUSED := test fake_ mock_ hexdump shim recording profiler kernel_runner _f16 _f32 _flt
sources = $(foreach f,$(wildcard $(1)),$(if $(strip $(foreach w,$(UNUSED),$(findstring $(w),$(notdir $(f))))),,$(f)))
CORE := $(call sources,$(addsuffix /*.cc,$(addprefix $(LITE)/,micro micro/arena_allocator \
	micro/memory_planner micro/tflite_bridge core/* kernels kernels/internal \
	kernels/internal/reference ../compiler/mlir/lite/core/api ../compiler/mlir/lite/schema)))
NAMES := $(addsuffix *.cc,kernel_util micro_tensor_utils $(KERNELS))
FAST := $(call sources,$(addprefix $(LITE)/micro/kernels/cmsis_nn/,$(NAMES)))
PLAIN := $(filter-out $(subst /cmsis_nn/,/,$(FAST)),$(call sources,$(addprefix $(LITE)/micro/kernels/,$(NAMES))))
OBJECTS := $(patsubst /%,$(OUT)/%.o,$(sort $(abspath $(CORE) $(FAST) $(PLAIN) $(call sources,$(CMSIS_NN)/Source/*/*.c))))

run: firmware-$(BOARD)
	$(EMULATOR) ./$<

firmware-$(BOARD): $(HERE)main.cc model.h $(OUT)/libmicro.a
	$(CXX) $(CPPFLAGS) $(CXXFLAGS) -Wall -Wextra -Werror -I. $< $(OUT)/libmicro.a $(LDFLAGS) -o $@

$(OUT)/libmicro.a: $(OBJECTS)
	@rm -f $@ && $(AR) qcs $@ $^

$(OUT)/%.cc.o: /%.cc
	@mkdir -p $(@D) && $(CXX) -w $(CPPFLAGS) $(CXXFLAGS) -c $< -o $@

$(OUT)/%.c.o: /%.c
	@mkdir -p $(@D) && $(CC) -w $(CPPFLAGS) -c $< -o $@

.PHONY: run
