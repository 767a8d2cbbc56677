# make fuzz [FUZZ_TARGETS=...] [FUZZ_SECONDS=N]: libFuzzer on each parser in turn, under ASan and UBSan.
# A corpus grows in build/fuzz/NAME, and an input that fails is saved beside it.

FUZZ_TARGETS ?= shards gguf config tokenizer reply state request template
FUZZ_SECONDS ?= 600
FUZZ_CXX ?= clang++
FUZZ := $(BUILD)/fuzz
FUZZ_FLAGS := $(filter-out -Wno-restrict,$(HOST_FLAGS)) -O1 -gline-tables-only -D_GLIBCXX_ASSERTIONS \
              -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all

# Only the parsers are instrumented. What else a model's config reaches comes from the ordinary build.
FUZZED := $(filter $(addprefix c/,base/file.% base/json.% store/checkpoint.% store/safetensors.% store/binder.% \
                   store/shard.% store/packing.% store/gguf% \
                   blocks/% models/% jinja/% text/% engine/prefix_files.% engine/prefix_index.% app/conversations.% server/api.% \
                   server/query.% server/responses.% server/openai.% server/anthropic.%),$(SOURCES))
FUZZED := $(filter-out %/forward.cpp %/synthetic.cpp %/manifest.cpp %/grammar.cpp,$(FUZZED))
UNFUZZED := $(filter-out $(FUZZED) $(addprefix c/,app/% bench/% hub/% server/% terminal/%),$(SOURCES))
FUZZ_OBJECTS := $(patsubst %.cpp,$(FUZZ)/objects/%.o,$(FUZZED) $(filter-out %_test.cpp,$(wildcard tests/fuzz/*.cpp)))

lint: tidy/tests/fuzz/main.cpp

.PHONY: fuzz
fuzz: $(FUZZ)/spillway-fuzz
	@set -e; for t in $(FUZZ_TARGETS); do \
	     $< --target=$$t $(FUZZ)/$$t -artifact_prefix=$(FUZZ)/$$t- -max_total_time=$(FUZZ_SECONDS) -timeout=60; done

$(FUZZ)/objects/%.o: %.cpp
	@mkdir -p $(@D); echo "compiling $< for fuzzing"
	@$(FUZZ_CXX) $(FUZZ_FLAGS) $(PACKAGE_FLAGS) -Itests -MMD -MP -c $< -o $@

$(FUZZ)/spillway-fuzz: $(FUZZ_OBJECTS) $(UNFUZZED:%.cpp=$(BUILD)/host/%.o)
	@$(FUZZ_CXX) $(FUZZ_FLAGS) $^ $(filter-out -lmimalloc,$(LIBS)) -o $@

-include $(FUZZ_OBJECTS:.o=.d)
