// Checkpoints with a damaged tensor, and requests that meet the damage.
#pragma once

#include <fcntl.h>

#include "engine/asking.h"

namespace spillway {

// Sets every byte of one row of a tensor, or of all. 0xFF is NaN in each float format.
inline void fill_rows(const Synthetic& model, std::string_view name_end, char byte, int64_t only_row = -1) {
    Checkpoint checkpoint;
    REQUIRE_OK(checkpoint_open(model.path, &checkpoint));
    for (const Shard& shard : checkpoint.shards) {
        for (const StoredTensor& t : shard.tensors) {
            if (!t.name.ends_with(name_end)) continue;
            const int64_t bytes = (t.end_bytes - t.begin_bytes) / (only_row < 0 ? 1 : t.shape.dims[0]);
            File file;
            REQUIRE_OK(file_open(shard.file.path, O_WRONLY, &file));
            REQUIRE_OK(file_write_at(file, t.begin_bytes + std::max<int64_t>(only_row, 0) * bytes,
                                     std::string(bytes, byte)));
            return;
        }
    }
    FAIL("no tensor is named ", name_end);
}

// One token's embedding is NaN. It comes in one request's prompt and in another's answer, and reaches the
// logits of a dense model, or else a router.
inline void check_poison_stays_put(const std::string& name, const MachineSettings& machine) {
    INFO(name);
    constexpr int32_t kPoison = 300;
    const Synthetic model(fixture(name), {.layers = 2, .seed = 1});
    fill_rows(model, name == "deepseek_v4" ? "embed.weight" : "embed_tokens.weight", '\xff', kPoison);
    Runner runner(model.path, {.exact = true, .context = 32, .sequences = 3, .drafts = 2}, machine);
    Asked good(random_tokens(1, 5), 7), reads({1, kPoison, 2}, 4),
        writes({3, 4}, 4, {.bias = {{kPoison, 1e4}}}), heir(good.prompt, 3);
    good.vocab = heir.vocab = 256;
    const Tokens want = answer_alone(runner.engine, good);
    good.answer.clear();
    good.finishes = 0;

    Scheduler scheduler;
    REQUIRE_OK(scheduler_open(runner.engine, {}, &scheduler));
    for (Asked* request : {&good, &writes, &reads}) {
        REQUIRE_OK(scheduler_submit(scheduler, *request));
        scheduler_step(scheduler);
    }
    REQUIRE_OK(generate(scheduler, heir));  // in a slot whose memory has held NaN
    CHECK((good.status.ok() && good.answer == want && good.finishes == 1));
    CHECK(heir.answer == Tokens(want.begin(), want.begin() + 3));
    CHECK_FAILS(reads.status, "not finite");
    CHECK_FAILS(writes.status, "not finite");
    CHECK(writes.answer == Tokens{kPoison});
}

}  // namespace spillway
