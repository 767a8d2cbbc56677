# make [CUDA=0|1] [HIP=0|1] [VK=0|1] [MPI=0|1] [TARGET]. docs/building.md lists the targets and variables.

VERSION := 0.2.0
BUILD ?= build
BIN := $(BUILD)/bin
OPT ?= -O3
PREFIX ?= /usr/local
DRY_RUN := $(findstring n,$(firstword -$(MAKEFLAGS)))
MAKEFLAGS += --no-builtin-rules --no-print-directory $(if $(filter 0,$(MAKELEVEL)),-j$(shell nproc))
.DELETE_ON_ERROR:

# ---- Backends: built if their compiler is found; =1 insists and =0 declines.

NVCC ?= $(shell command -v nvcc || command -v "$${CUDA_HOME:-/usr/local/cuda}/bin/nvcc")
HIPCC ?= $(shell command -v hipcc || command -v "$${ROCM_PATH:-/opt/rocm}/bin/hipcc")
GLSLANG ?= $(if $(shell pkg-config --exists vulkan 2>/dev/null && echo found),glslangValidator)
MPICXX ?= mpicxx
# Vulkan drivers and MPI leak a little, which a sanitizer would blame on the tests.
VK ?= $(if $(SANITIZE),0)
MPI ?= $(if $(SANITIZE),0)

NVCC_RELEASE := $(if $(filter 0,$(CUDA)),,$(shell "$(NVCC)" --version 2>/dev/null | sed -n 's/.*release \([0-9.]*\).*/\1/p'))
ifneq ($(filter 7.% 8.% 9.% 10.% 11.%,$(NVCC_RELEASE)),)
OLD_NVCC := $(NVCC) is CUDA $(NVCC_RELEASE), and the CUDA backend needs 12 or newer; install that, and put it on PATH or set NVCC
$(if $(filter 1,$(CUDA)),$(error $(OLD_NVCC)),$(info Building without CUDA: $(OLD_NVCC)))
override CUDA := 0
endif

# Code for 8.0 runs on all of 8.x. 12.0 is RTX 50, and 12.1 is DGX Spark.
ifeq ($(origin CUDA_ARCHS),undefined)
CUDA_ARCHS := $(strip 80 90a $(if $(filter 0,$(CUDA)),,\
              $(patsubst sm_%,%,$(filter sm_120 sm_121,$(shell "$(NVCC)" --list-gpu-code 2>/dev/null)))))
CUDA_PTX ?= 90
endif

# $(call rocm_since,VERSION,ARCHS): ARCHS if HIP is at least that new.
ROCM_VERSION = $(shell HIP_PLATFORM=amd "$(HIPCC:hipcc=hipconfig)" --version 2>/dev/null)
rocm_since = $(shell printf '%s\n' $1 '$(ROCM_VERSION)' | sort -C -V && echo $2)
HIP_ARCHS ?= $(strip gfx906 gfx90a gfx1030 $(call rocm_since,5.5,gfx1100 gfx1101 gfx1102) \
             $(call rocm_since,6.0,gfx942) $(call rocm_since,6.4,gfx1151 gfx1200 gfx1201))

# MPI's wrapper only gives the flags, so that one compiler builds everything. Debian has it even without the headers.
mpi_flags = $(filter $1,$(shell "$(MPICXX)" -show 2>/dev/null))
MPI_FLAGS = $(patsubst -I%,-isystem %,$(call mpi_flags,-I%))
MPI_FOUND := $(if $(filter 0,$(MPI)),,$(if $(call mpi_flags,-l%),\
             $(shell $(CXX) $(MPI_FLAGS) -E -include mpi.h -x c /dev/null >/dev/null 2>&1 && echo mpi)))
$(if $(filter 1,$(MPI)),$(if $(strip $(MPI_FOUND)),,$(error MPI=1, but MPI was not found; put mpicxx on PATH or set MPICXX)))

# $(call backend,NAME,SWITCH,COMPILER,OTHER_NEEDS): NAME if it is to be built.
backend = $(if $(filter 0,$($2)),,$(if $(shell command -v "$($3)"),$1,$(if $(filter 1,$($2)),\
          $(error $2=1, but its compiler$4 was not found; put it on PATH or set $3))))
BACKENDS := $(strip $(call backend,cuda,CUDA,NVCC) $(call backend,hip,HIP,HIPCC) \
            $(call backend,vulkan,VK,GLSLANG, or pkg-config's vulkan package) $(MPI_FOUND))

# ---- Flags

ARCH := $(firstword $(subst -, ,$(shell $(CXX) -dumpmachine 2>/dev/null || uname -m)))
PACKAGES := simdjson oniguruma libutf8proc libcurl libcrypto libedit hwloc md4c
GCC := $(if $(findstring clang,$(shell $(CXX) --version 2>/dev/null)),,yes)
# g++ 12 sees overlaps that are not there in "text" + string.
WARNINGS := -Wall -Wextra -Wshadow -Wno-missing-field-initializers $(if $(GCC),-Wno-restrict)
# Contraction is off so that a sum's bits do not depend on how the compiler unrolled it.
HOST_FLAGS := -std=c++20 $(OPT) -ffp-contract=off -fno-math-errno -fPIC -fvisibility=hidden -pthread -Ic \
              -I$(BUILD)/generated -DSPILLWAY_VERSION=\"$(VERSION)\" $(WARNINGS) \
              $(if $(SANITIZE),-fsanitize=$(SANITIZE) -fno-sanitize-recover=all) \
              $(if $(filter-out x86_64,$(ARCH)),-fsigned-char) $(CXXFLAGS)
# $(call pkg_config,OPTION,PACKAGES,FALLBACK): a library without a .pc file is taken to be in the usual place.
pkg_config = $(shell pkg-config $1 $2 2>/dev/null || for p in $2; do pkg-config $1 $$p 2>/dev/null || $3; done)
package_flags = $(patsubst -I%,-isystem %,$(call pkg_config,--cflags,$1,:))
PACKAGE_FLAGS = $(call package_flags,$(PACKAGES))
PACKAGE_LIBS = $(call pkg_config,--libs,$(PACKAGES) libmicrohttpd,echo " -l$${p#lib}" | sed s/oniguruma/onig/)
TEST_FLAGS = -Itests
# libc precedes Oniguruma, whose regcomp would otherwise stand in for the one that GPU drivers expect.
LIBS = -Wl,--push-state,--no-as-needed $(if $(SANITIZE),,-lmimalloc) -Wl,-lc,--pop-state \
       $(PACKAGE_LIBS) -ldl $(LDFLAGS)

# g++ 12 takes the undefined operands of its own AVX-512 intrinsics for mistakes.
ISA_avx2 := -mavx2 -mfma -mf16c
ISA_avx_vnni := $(ISA_avx2) -mavxvnni
ISA_avx512 := $(ISA_avx2) -mavx512f -mavx512bw -mavx512vl -mavx512dq -mavx512vnni -Wno-uninitialized \
              $(if $(GCC),-Wno-maybe-uninitialized)
ISA_avx512_bf16 := $(ISA_avx512) -mavx512bf16 -mavx512vbmi -mgfni
ISA_amx := $(ISA_avx512_bf16)
ISA_amx_model := $(ISA_amx)
ISA_neon := -march=armv8.2-a+dotprod
ISA_neon_i8mm := $(ISA_neon)+i8mm

# Cards that have no native code compile the PTX when they load it. PORTABLE=1 builds for CUDA only what HIP builds.
CUDA_PTX ?= $(patsubst %a,%,$(lastword $(CUDA_ARCHS)))
COMPILE_cuda = "$(NVCC)" -std=c++20 -O3 -Ic -lineinfo -fmad=false --expt-relaxed-constexpr -diag-suppress 128,2810 \
               -Xcompiler -fPIC,-fvisibility=hidden $(foreach a,$(CUDA_ARCHS),-gencode arch=compute_$a,code=sm_$a) \
               $(foreach a,$(CUDA_PTX),-gencode arch=compute_$a,code=compute_$a) \
               $(if $(PORTABLE),-DSPILLWAY_PORTABLE) $(GPUFLAGS)
LINK_cuda = "$(NVCC)" -shared -cudart static -Wno-deprecated-gpu-targets
LINK_hip = HIP_PLATFORM=amd "$(HIPCC)" -shared $(HIP_ARCHS:%=--offload-arch=%)
COMPILE_hip = HIP_PLATFORM=amd "$(HIPCC)" -x hip -DSPILLWAY_HIP -std=c++20 -O3 -ffp-contract=off -Ic -fPIC -fvisibility=hidden \
              $(HIP_ARCHS:%=--offload-arch=%) $(GPUFLAGS)

# Files without kernels go to the host's compiler, which is quicker, and which std::map does not crash.
COMPILE_HOST_cuda = $(CXX) $(HOST_FLAGS) -O2 $(if $(PORTABLE),-DSPILLWAY_PORTABLE) -isystem "$(CUDA_INCLUDE)"
CUDA_INCLUDE = $(shell "$(NVCC)" --dryrun -E -x cu /dev/null 2>&1 | sed -n 's/.*INCLUDES="-I\([^"]*\)".*/\1/p' | grep . || echo /usr/include)
COMPILE_HOST_hip = $(CXX) $(HOST_FLAGS) -DSPILLWAY_HIP -D__HIP_PLATFORM_AMD__ -D__HIP_PLATFORM_HCC__ \
                   -idirafter "$(dir $(HIPCC))../include"
# For Vulkan all is the host's code, and a kernel's source is found as SPIR-V in a folder that is searched first.
VULKAN_FLAGS = -DSPILLWAY_VULKAN -I$(BUILD)/spirv $(shell pkg-config --cflags vulkan)
COMPILE_vulkan = $(CXX) $(VULKAN_FLAGS) $(HOST_FLAGS) -O2 -x c++
LINK_vulkan = $(CXX) $(HOST_FLAGS) -shared $(LDFLAGS)
LIBS_vulkan = $(shell pkg-config --libs vulkan)
COMPILE_mpi = $(CXX) $(HOST_FLAGS) $(MPI_FLAGS)
LINK_mpi = $(LINK_vulkan)
LINKER_OPTION := -Wl,%
LIBS_mpi = $(filter-out -lmpi_cxx -lmpicxx,$(call mpi_flags,-L% -l% $(LINKER_OPTION)))
# tests/emulator stands in for the CUDA toolkit. Its fibers jump between stacks, which fortified code refuses.
EMULATED := $(BUILD)/emulated/bin
EMULATOR_FLAGS := -Itests/emulator -U_FORTIFY_SOURCE -fno-strict-aliasing -Wno-unknown-pragmas -Wno-sign-compare \
                  -Wno-unused-parameter
COMPILE_emulated = $(CXX) $(EMULATOR_FLAGS) $(HOST_FLAGS) -O1 -x c++
LINK_emulated_amd = $(LINK_emulated)
COMPILE_emulated_amd = $(COMPILE_emulated) -DSPILLWAY_AMD=1
AMD_LAYOUTS := RDNA3 RDNA4 CDNA
LINK_emulated = $(CXX) $(HOST_FLAGS) -shared

# ---- Files

SIMD_x86_64 := $(wildcard c/backend/cpu/simd/avx*.cpp c/backend/cpu/simd/amx.cpp)
SIMD_aarch64 := $(wildcard c/backend/cpu/simd/neon*.cpp)
SOURCES := $(sort $(SIMD_$(ARCH)) $(filter-out $(SIMD_x86_64) $(SIMD_aarch64) c/backend/gpu/% c/backend/mpi/%,\
           $(shell find c -name '*.cpp')))
TEST_SOURCES := $(filter-out tests/emulator/% tests/fuzz/main.cpp $(if $(filter x86_64,$(ARCH)),,%/amx_model.cpp),\
                $(sort $(shell find tests -name '*.cpp')))
GPU := c/backend/gpu
TILE_SOURCES := $(GPU)/launch/tiles.cu
NVIDIA_SOURCES := $(wildcard $(GPU)/nvidia/*.cu)
GPU_SOURCES := $(filter-out $(TILE_SOURCES),$(wildcard $(GPU)/*.cpp $(GPU)/launch/*.cu))
CUDA_SOURCES := $(GPU_SOURCES) $(wildcard $(GPU)/cuda/*.cpp $(GPU)/cuda/*.cu)
SOURCES_hip := $(CUDA_SOURCES) $(TILE_SOURCES)
SOURCES_cuda := $(CUDA_SOURCES) $(TILE_SOURCES) $(if $(PORTABLE),,$(NVIDIA_SOURCES))
SOURCES_vulkan := $(GPU_SOURCES) $(TILE_SOURCES) $(wildcard $(GPU)/vulkan/*.cpp)
SOURCES_mpi := $(wildcard c/backend/mpi/*.cpp)
SOURCES_emulated := $(CUDA_SOURCES) $(TILE_SOURCES) $(NVIDIA_SOURCES) $(wildcard tests/emulator/*.cpp)
SOURCES_emulated_amd := $(CUDA_SOURCES) $(filter-out %/matrices.cpp,$(wildcard tests/emulator/*.cpp))
SPIRV := $(patsubst c/%,$(BUILD)/spirv/%,$(wildcard $(GPU)/kernels/*.comp))
OBJECTS := $(SOURCES:%.cpp=$(BUILD)/host/%.o)
TEST_OBJECTS := $(TEST_SOURCES:%.cpp=$(BUILD)/host/%.o)
# PLAIN names a finished build without sanitizers. The objects that a sanitizer would learn nothing from are taken
# from there: the tests' own, and for ThreadSanitizer the arithmetic and what only the main thread runs.
UNTHREADED := $(addprefix $(BUILD)/host/c/,backend/cpu/simd/% bench/% blocks/% format/% hub/% models/% terminal/% app/%)
borrow = $(if $(PLAIN),$(filter-out $2,$1) $(patsubst $(BUILD)/%,$(PLAIN)/%,$(filter $2,$1)),$1)
OBJECTS := $(call borrow,$(OBJECTS),$(if $(filter thread,$(SANITIZE)),$(UNTHREADED)))
TEST_OBJECTS := $(call borrow,$(TEST_OBJECTS),%)
BASE_OBJECTS := $(patsubst %,$(BUILD)/host/c/base/%.o,status file memory os pool) $(BUILD)/host/c/device/build_id.o
LIBRARIES := $(BACKENDS:%=$(BIN)/libspillway-%.so)
FAMILIES := kimi_k3 glm5 deepseek_v4 qwen4 hy4

# ---- Targets

.PHONY: all chat grammar grammar-if-possible test-c test-wide test-gpu-kernels test-amd-kernels test-faults test-vulkan test-arm \
        test-numa install uninstall dist clean format lint $(FAMILIES) FORCE

# The goals that may install system packages do so before anything else is compiled.
SETUP := $(if $(filter chat test-c test-wide install dist,$(MAKECMDGOALS)),$(BUILD)/ready)

all: $(BIN)/spillway $(LIBRARIES)
	@rm -f $(filter-out $(LIBRARIES),$(wildcard $(BIN)/libspillway-*.so))
	@echo "built $(BIN)/spillway with backends: $(strip $(filter-out mpi,$(BACKENDS)) cpu $(filter mpi,$(BACKENDS)))"

$(FAMILIES): all
	@ln -sf spillway $(BIN)/$@

chat: $(BUILD)/ready all grammar-if-possible
	@$(BIN)/spillway chat $(MODEL)

# All else works without it, so a machine that cannot reach PyPI goes on.
grammar-if-possible: all $(filter grammar,$(MAKECMDGOALS))
	@test -e $(BIN)/libllguidance.so || tools/grammar.sh $(BIN) || echo 'going on without enforced output; `make grammar` tries again'

grammar: $(BIN)/libllguidance.so
$(BIN)/libllguidance.so: tools/grammar.sh | $(SETUP)
	@tools/grammar.sh $(BIN)

# A backend that is asked for by name must also run.
DEMANDS = SPILLWAY_TEST_BACKENDS="$(if $(filter 1,$(CUDA)),cuda) $(if $(filter 1,$(HIP)),hip) $(if $(filter 1,$(VK)),vulkan) $(if $(filter 1,$(MPI)),mpi)"

test-c: $(BUILD)/ready all $(BIN)/spillway-tests
	$(DEMANDS) $(BIN)/spillway-tests --test-suite-exclude=wide,faults

test-wide: $(BUILD)/ready all $(BIN)/spillway-tests
	$(DEMANDS) $(BIN)/spillway-tests --test-suite=wide

test-gpu-kernels: $(EMULATED)/libspillway-cuda.so $(BIN)/spillway $(BIN)/spillway-tests
	@ln -f $(BIN)/spillway $(BIN)/spillway-tests $(EMULATED)
	SPILLWAY_TEST_BACKENDS=cuda $(EMULATED)/spillway-tests --source-file='*/tests/gpu/*,tests/gpu/*' --test-suite-exclude=wide,faults

test-amd-kernels: $(AMD_LAYOUTS:%=$(BUILD)/emulated_amd/%/tested)
$(BUILD)/emulated_amd/%/tested: $(BUILD)/emulated_amd/%/libspillway-cuda.so $(BIN)/spillway-tests FORCE
	@ln -f $(BIN)/spillway-tests $(@D)
	SPILLWAY_TEST_BACKENDS=cuda $(@D)/spillway-tests --test-case='every op gives*' --subcase='*in tiles*,quant tables*'

test-faults: all $(BIN)/spillway-tests
	$(BIN)/spillway-tests --test-suite=faults --test-case='out of memory*'
	$(BIN)/spillway-tests --test-suite=faults --test-case='a kernel fault*'

test-vulkan: $(BIN)/spillway $(BIN)/libspillway-vulkan.so $(BIN)/spillway-tests
	SPILLWAY_TEST_BACKENDS=vulkan SPILLWAY_TEST_VULKAN_ALONE=1 $(BIN)/spillway-tests --source-file='*/matmul_test.cpp,*/service_test.cpp,*/tests/gpu/*,tests/gpu/*' \
	    --test-suite-exclude=wide,faults

test-arm:
	+@tools/test-arm.sh $(BUILD)/arm

test-numa: $(BIN)/spillway-tests
	@tools/test-numa.sh $(BUILD)/numa $<

# Under sudo it takes what the user built: root may have neither that build's variables nor its GPU compilers.
install: $(if $(and $(SUDO_USER),$(wildcard $(BIN)/spillway)),,$(BUILD)/ready all grammar-if-possible)
	@tools/install.sh $(BIN) "$(DESTDIR)$(PREFIX)"
	@echo "installed $(DESTDIR)$(PREFIX)/bin/spillway"

uninstall:
	@tools/install.sh --remove "$(DESTDIR)$(PREFIX)"

dist: $(BUILD)/ready all grammar
	@tools/dist.sh $(BIN) $(BUILD)/spillway-$(VERSION)-linux-$(ARCH).tar.gz

clean:
	rm -rf $(BUILD)

FORMATTED = $(shell find c tests tools -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.comp' -o -name '*.js')

format:
	@clang-format -i $(FORMATTED)

# Files that need flags of their own are checked one by one, and the others in batches.
TIDY_ALONE := $(filter c/backend/cpu/simd/% %/amx_model.cpp,$(SOURCES) $(TEST_SOURCES)) $(SIMD_aarch64) \
              c/device/build_id.cpp
TIDY_FLAGS = $(HOST_FLAGS) $(PACKAGE_FLAGS) $(TEST_FLAGS) -Wno-unknown-warning-option -fno-caret-diagnostics

lint: $(BUILD)/generated/manifests.inc $(BUILD)/generated/page.inc $(addprefix tidy/,$(TIDY_ALONE) $(if $(filter vulkan,$(BACKENDS)),$(wildcard $(GPU)/vulkan/*.cpp)) \
      $(if $(filter mpi,$(BACKENDS)),$(SOURCES_mpi)))
	@clang-format --dry-run --Werror $(FORMATTED)
	@tools/tidy.py $(filter-out $(TIDY_ALONE),$(SOURCES) $(TEST_SOURCES)) -- $(TIDY_FLAGS)

$(SIMD_aarch64:%=tidy/%): PACKAGE_FLAGS = --target=aarch64-linux-gnu
tidy/%: $(BUILD)/generated/manifests.inc FORCE
	@clang-tidy --quiet $* -- $(TIDY_FLAGS) $(ISA_$(basename $(notdir $*)))

# ---- Rules

$(BUILD)/ready: FORCE
	@tools/setup.sh build

# Set-up may install Vulkan's compiler. If it does, make starts over, and finds it.
ifeq ($(filter vulkan,$(BACKENDS))$(VK)$(MAKE_RESTARTS)$(SUDO_USER)$(DRY_RUN),)
-include $(SETUP:%=%_for_vulkan)
endif
$(BUILD)/ready_for_vulkan: $(BUILD)/ready
	@if pkg-config --exists vulkan; then mkdir -p $(@D) && touch $@; fi

# $(call remember,TEXT) rewrites the target only if TEXT has changed, so that new flags rebuild.
remember = @mkdir -p $(@D); echo '$1' | cmp -s - $@ || echo '$1' > $@

$(BUILD)/host/flags: FORCE | $(SETUP)
	$(call remember,$(CXX) $(HOST_FLAGS) $(PACKAGE_FLAGS) $(LIBS))

$(BUILD)/host/c/%.o: c/%.cpp $(BUILD)/host/flags
	@mkdir -p $(@D); echo "compiling $<"
	@$(CXX) $(HOST_FLAGS) $(PACKAGE_FLAGS) $(ISA_$(notdir $*)) $(LIGHT) -MMD -MP -c $< -o $@

$(BUILD)/host/tests/%.o: tests/%.cpp $(BUILD)/host/flags
	@mkdir -p $(@D); echo "compiling $<"
	@$(CXX) $(HOST_FLAGS) $(PACKAGE_FLAGS) $(TEST_FLAGS) $(ISA_$(notdir $*)) $(LIGHT) -MMD -MP -c $< -o $@

# Code that is never hot compiles several times faster when it is optimised less, calls ASan's checks instead of
# inlining them, and has its libraries' headers precompiled, which ccache would not cache.
COLD_FOLDERS := app hub server $(if $(SANITIZE),bench blocks engine jinja models plan terminal text)
COLD_OBJECTS := $(filter $(foreach f,$(COLD_FOLDERS),$(BUILD)/host/c/$f/%),$(OBJECTS)) \
                $(filter-out $(BUILD)/host/tests/backend/%,$(filter $(BUILD)/%,$(TEST_OBJECTS)))
COLD_FLAGS := $(if $(and $(GCC),$(SANITIZE)),-Og --param asan-instrumentation-with-call-threshold=0,-O1)
COLD_HEADER := $(if $(findstring ccache,$(CXX)),,$(if $(GCC),$(BUILD)/host/libraries.h))
$(BUILD)/host/tests/backend/%.o: LIGHT := -O1
$(COLD_OBJECTS): LIGHT := $(COLD_FLAGS) $(COLD_HEADER:%=-include %)
$(COLD_OBJECTS): $(COLD_HEADER:=.gch)
$(BUILD)/host/libraries.h.gch: $(BUILD)/host/flags
	@printf '#include <%s>\n' atomic deque filesystem span thread variant nlohmann/json.hpp > $(basename $@)
	@$(CXX) $(HOST_FLAGS) $(PACKAGE_FLAGS) $(COLD_FLAGS) -x c++-header $(basename $@) -o $@

$(BUILD)/host/c/server/http.o: private PACKAGE_FLAGS += $(call package_flags,libmicrohttpd)

$(BUILD)/host/c/device/build_id.o tidy/c/device/build_id.cpp: $(BUILD)/generated/source_hash.inc
$(BUILD)/generated/source_hash.inc: FORCE | $(SETUP)
	$(call remember,"$(shell find c -type f | LC_ALL=C sort | xargs cat | sha256sum | cut -c1-12)")

$(BUILD)/host/c/models/manifest.o: $(BUILD)/generated/manifests.inc
$(BUILD)/generated/manifests.inc: models $(wildcard models/*.json) | $(SETUP)
	@mkdir -p $(@D)
	@for f in models/*.json; do echo "{\"$$(basename $$f .json)\", R\"json($$(cat $$f))json\"},"; done > $@

PAGE := $(wildcard c/server/page/*)
$(BUILD)/host/c/server/page.o: $(BUILD)/generated/page.inc
$(BUILD)/generated/page.inc: c/server/page $(PAGE) | $(SETUP)
	@mkdir -p $(@D)
	@for f in $(PAGE); do printf '{"%s", R"page(%s\n)page"},\n' "$${f##*/}" "$$(cat $$f)"; done > $@

$(BIN)/spillway: $(OBJECTS)
	@mkdir -p $(@D)
	@$(CXX) $(HOST_FLAGS) $^ $(LIBS) -o $@

# Of an inline function the linker keeps the first copy, which should be the one that a sanitizer has seen.
$(BIN)/spillway-tests: $(filter-out %/app/main.o,$(OBJECTS)) $(TEST_OBJECTS)
	@mkdir -p $(@D)
	@$(CXX) $(HOST_FLAGS) $^ $(LIBS) -Wl,--export-dynamic-symbol=vkQueueSubmit -o $@

define backend_rules
$(BUILD)/$1/flags: FORCE | $(SETUP)
	$$(call remember,$$(COMPILE_$1))

$(BUILD)/$1/%.o: % $(BUILD)/$1/flags
	@mkdir -p $$(@D); echo "compiling $$< for $1"
	@$$(or $$(and $$(filter %.cpp,$$<),$$(COMPILE_HOST_$1)),$$(COMPILE_$1)) -MMD -MP -c $$< -o $$@

$2: $(SOURCES_$1:%=$(BUILD)/$1/%.o) $(BASE_OBJECTS)
	@mkdir -p $$(@D)
	@$$(LINK_$1) $$^ $$(LIBS_$1) -o $$@
endef
$(foreach b,$(BACKENDS),$(eval $(call backend_rules,$b,$(BIN)/libspillway-$b.so)))
$(eval $(call backend_rules,emulated,$(EMULATED)/libspillway-cuda.so))

# RTX 40 cards run the code for 8.0, but their FP8 instructions need code of their own.
$(BUILD)/cuda/$(GPU)/nvidia/gemm_fp8.cu.o: private COMPILE_cuda += $(if $(filter 80 86,$(CUDA_ARCHS)),\
    $(if $(filter 89,$(CUDA_ARCHS)),,-gencode arch=compute_89,code=sm_89))

# A library for each of AMD's layouts of matrices. They differ only in the kernels on fragments.
AMD_LIBRARIES := $(AMD_LAYOUTS:%=$(BUILD)/emulated_amd/%/libspillway-cuda.so)
$(eval $(call backend_rules,emulated_amd,$(AMD_LIBRARIES)))
$(foreach l,$(AMD_LAYOUTS),$(eval $(BUILD)/emulated_amd/$l/libspillway-cuda.so: $(BUILD)/emulated_amd/$l/tiles.o))
$(BUILD)/emulated_amd/%/tiles.o: $(TILE_SOURCES) $(BUILD)/emulated_amd/flags
	@mkdir -p $(@D); echo "compiling $< for emulated $*"
	@$(COMPILE_emulated_amd) -DMATRIX_CORES=$* -MMD -MP -c $< -o $@

$(BUILD)/spirv/flags: FORCE | $(SETUP)
	$(call remember,$(shell "$(GLSLANG)" --version | head -1))

$(BUILD)/spirv/%.comp: c/%.comp $(wildcard $(GPU)/kernels/*.h $(GPU)/vulkan/*.glsl) c/format/decode.h $(wildcard c/format/quant_*.h) c/device/elementwise.h $(BUILD)/spirv/flags
	@mkdir -p $(@D); echo "compiling $< for vulkan"
	@tools/spirv.sh "$(GLSLANG)" $< $@

$(patsubst %,$(BUILD)/vulkan/%.o,$(filter %.cu,$(SOURCES_vulkan))): | $(SPIRV)
tidy/$(GPU)/vulkan/%: TEST_FLAGS = $(VULKAN_FLAGS)
tidy/c/backend/mpi/%: TEST_FLAGS = $(MPI_FLAGS)

include tests/fuzz/fuzz.mk

-include $(shell find $(BUILD)/host $(BUILD)/emulated* $(BACKENDS:%=$(BUILD)/%) -name '*.d' 2>/dev/null)
