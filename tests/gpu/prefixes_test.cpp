// Saved state whose device is a GPU.
#include "engine/prefixes.h"

#include "engine/asking.h"
#include "gpu/script.h"

namespace spillway {

TEST_CASE("state that lies partly on a GPU, and ends in drafts, comes back from the disk") {
    for (const MachineSettings& machine : layer_machines()) {
        const Synthetic model(fixture("kimi_k3"), {.layers = 4, .seed = 1});
        const TempFolder disk;
        const auto answer = [&](Asked& request, const PrefixSettings& settings, const MachineSettings& on) {
            Runner runner(model.path,
                          {.exact = true, .context = 128, .snapshots = 4, .max_gpu_layers = 2, .drafts = 2},
                          on);
            CHECK(gpu_layers(runner.engine.plan) == (on.gpus.empty() ? 0 : 2));
            Prefixes prefixes;
            Scheduler scheduler;
            REQUIRE_OK(prefixes_open(runner.engine, settings, &prefixes));
            REQUIRE_OK(scheduler_open(runner.engine, prefixes_store(prefixes), &scheduler));
            request.vocab = 2;  // so that lookups find drafts
            REQUIRE_OK(generate(scheduler, request));
            prefixes_save_all(prefixes);
        };
        Asked first(random_tokens(1, 56), 14);
        answer(first, {disk.path, 1 << 30}, machine);
        Tokens history = first.prompt;
        history.insert(history.end(), first.answer.begin(), first.answer.end());
        Asked resumed(history, 1), cold(history, 1);
        for (Asked* request : {&resumed, &cold}) {
            request->logprobs = true;
            request->on_token = [](void* self, const Token& token, bool*) {
                Asked::of(self).answer = {token.id, int32_t(token.logprob * 1e6F)};
                return Status{};
            };
        }
        answer(resumed, {disk.path, 1 << 30}, machine);
        answer(cold, {}, {});
        CHECK((first.statistics.drafted > 0 && resumed.statistics.cached_tokens == 69));
        CHECK(std::abs(resumed.answer[1] - cold.answer[1]) < 200);  // millionths
    }
}

}  // namespace spillway
