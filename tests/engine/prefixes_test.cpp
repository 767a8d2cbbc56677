// Resuming from forks and files gives the logits of a cold run.
#include "engine/prefixes.h"

#include <openssl/sha.h>

#include "engine/poison.h"

namespace spillway {
namespace {

namespace fs = std::filesystem;

struct Result {
    int64_t cached = 0;
    Tokens answer = {};
    std::vector<float> logprobs = {};
};

// One life of a process.
struct Life {
    Runner runner;
    Prefixes prefixes;
    Scheduler scheduler;

    Life(const Synthetic& model, const PrefixSettings& settings, int64_t context = 1024)
        : runner(model.path, {.exact = true, .context = context, .step_rows = 64, .snapshots = 7},
                 {.threads = 1}) {
        REQUIRE_OK(prefixes_open(runner.engine, settings, &prefixes));
        REQUIRE_OK(scheduler_open(runner.engine, prefixes_store(prefixes), &scheduler));
    }

    Result ask(const Tokens& prompt, int64_t boundary = 0) {
        Result outcome;
        Request request = {.prompt = prompt,
                           .max_tokens = 4,
                           .logprobs = true,
                           .snapshots = choose_snapshots(runner.engine, std::ssize(prompt), {boundary}),
                           .context = &outcome,
                           .on_token = [](void* context, const Token& token, bool*) {
                               static_cast<Result*>(context)->answer.push_back(token.id);
                               static_cast<Result*>(context)->logprobs.push_back(token.logprob);
                               return Status{};
                           }};
        REQUIRE_OK(generate(scheduler, request));
        prefixes_save_all(prefixes);
        outcome.cached = request.statistics.cached_tokens;
        return outcome;
    }
};

Tokens joined(Tokens first, const Tokens& second) {
    first.insert(first.end(), second.begin(), second.end());
    return first;
}

void check_same(const Result& got, const Result& cold) {
    REQUIRE(got.answer == cold.answer);
    for (size_t i = 0; i < got.logprobs.size(); i++)
        CHECK(std::abs(got.logprobs[i] - cold.logprobs[i]) < 2e-4);
}

int64_t folder_bytes(const std::string& path) {
    int64_t bytes = 0;
    for (const fs::directory_entry& entry : fs::directory_iterator(path)) bytes += int64_t(entry.file_size());
    return bytes;
}

TEST_CASE("paged, ring and recurrent state resume after side requests and restarts") {
    for (const std::string name :
         {"glm5", "deepseek_v4", "kimi_k3", "deepseek_v41", "glm5_next", "hy_v4", "kimi_k31", "qwen4_exp"}) {
        CAPTURE(name);
        const Synthetic model(fixture(name));
        const TempFolder disk;
        const PrefixSettings settings = {disk.path, 1 << 30, "weights"};
        const Tokens turns = random_tokens(1, 144), prompt = joined(turns, {300, 301});
        const Tokens rewritten = joined(turns, random_tokens(2, 20));
        Result first;
        {
            Life life(model, settings);
            first = life.ask(prompt, 144);
            life.ask(random_tokens(3, 30));
            const Result again = life.ask(prompt, 144);
            CHECK((first.cached == 0 && again.cached == 146 && again.logprobs == first.logprobs));
        }
        const Result repeated = Life(model, settings).ask(prompt, 144);
        CHECK((repeated.cached == 146 && repeated.logprobs == first.logprobs));

        const Tokens continued = joined(joined(prompt, first.answer), random_tokens(4, 20));
        const Result after_answer = Life(model, settings).ask(continued);
        const Result after_turns = Life(model, settings).ask(rewritten);
        CHECK((after_answer.cached == 149 && after_turns.cached == 144));
        check_same(after_answer, Life(model, {}).ask(continued));
        const Result other_weights = Life(model, {disk.path, 1 << 30, "others"}).ask(rewritten);
        CHECK(other_weights.cached == 0);
        check_same(after_turns, other_weights);
    }
}

TEST_CASE("a prompt that is cancelled halfway goes on from there, even after a restart") {
    const Synthetic model(fixture("kimi_k3"));
    const TempFolder disk;
    const Tokens prompt = random_tokens(1, 200);
    {
        Life life(model, {disk.path, 1 << 30});
        Request request = {.prompt = prompt};
        REQUIRE_OK(scheduler_submit(life.scheduler, request));
        for (int steps = 0; scheduler_step(life.scheduler);) request.cancel = ++steps >= 2;
        CHECK(request.status.outcome == Outcome::cancelled);
        prefixes_save_all(life.prefixes);
    }
    const Result retried = Life(model, {disk.path, 1 << 30}).ask(prompt);
    CHECK(retried.cached == 128);
    check_same(retried, Life(model, {}).ask(prompt));
}

TEST_CASE("whichever saved file is damaged or gone, the answer is that of a cold run") {
    const Synthetic model(fixture("kimi_k3"), {.layers = 4, .seed = 1});
    const TempFolder disk;
    const Tokens prompt = random_tokens(1, 70);
    const Result cold = Life(model, {disk.path + "/whole", 1 << 30}).ask(prompt);
    int64_t misses = 0, files = 0;
    for (const std::string& name : list_folder(disk.path + "/whole")) {
        const std::string copy = disk.path + "/copy" + name, path = (fs::path(copy) / name).string();
        fs::copy(disk.path + "/whole", copy);
        File file;
        REQUIRE_OK(file_open(path, O_WRONLY, &file));
        if (files % 3 == 0) REQUIRE_OK(file_write_at(file, 40, "damage"));
        if (files % 3 == 1) fs::resize_file(path, 20);
        if (files % 3 == 2) fs::remove(path);
        files++;
        const Result outcome = Life(model, {copy, 1 << 30}).ask(prompt);
        check_same(outcome, cold);
        misses += outcome.cached == 0;
        CHECK(Life(model, {copy, 1 << 30}).ask(prompt).cached == 70);
    }
    CHECK(misses == 4);  // the prompt's record, page, fixed block and logits
}

TEST_CASE("the folder is private and bounded, and gets only the pages that are new") {
    const Synthetic model(fixture("llama"));
    const TempFolder disk;
    const std::string path = disk.path + "/prefixes";
    const Tokens prompt = random_tokens(1, 900);
    int64_t page_bytes = 0;
    {
        Life life(model, {path, 1 << 30});
        page_bytes = life.runner.engine.pages.layout.page_bytes;
        life.ask(prompt);
        const int64_t before = folder_bytes(path);
        life.ask(joined(prompt, random_tokens(2, 10)));
        CHECK(folder_bytes(path) - before < 3 * page_bytes);
        CHECK(fs::status(path).permissions() == fs::perms::owner_all);
    }
    Life life(model, {path, 8 * page_bytes});
    for (uint64_t seed = 3; seed < 9; seed++) {
        life.ask(random_tokens(seed, 200));
        CHECK(folder_bytes(path) <= 8 * page_bytes);
    }
    CHECK(Life(model, {path, 8 * page_bytes}).ask(random_tokens(8, 200)).cached == 200);
}

TEST_CASE("conversations that take turns in a pool with room for one come back from the disk") {
    const Synthetic model(fixture("llama"));
    const TempFolder disk;
    Life life(model, {disk.path, 1 << 30});
    const Tokens a = random_tokens(1, 1000), b = random_tokens(2, 1000);
    const Result first = life.ask(a);
    life.ask(b);
    const Result again = life.ask(a);
    CHECK((again.cached == 1000 && again.logprobs == first.logprobs));
}

TEST_CASE("state that proves bad is computed afresh and forgotten, and no other") {
    const Synthetic model(fixture("llama"));
    const TempFolder disk;
    Life life(model, {disk.path, 1 << 30});
    const Tokens system = random_tokens(1, 20), a = joined(system, random_tokens(2, 200)),
                 b = joined(system, random_tokens(3, 200));
    life.ask(b);
    const Result cold = life.ask(a);
    PagePool& pool = life.runner.engine.pages;
    memset(pool.memory.get(), 0xFF, pool.references.size() * pool.layout.page_bytes);
    const Tokens longer = joined(a, {1});
    const Result healed = life.ask(longer);
    CHECK(healed.cached == 0);
    check_same(healed, Life(model, {}).ask(longer));
    Life later(model, {disk.path, 1 << 30});
    const Result retry = later.ask(a);
    CHECK((retry.cached == 208 && retry.answer == cold.answer && later.ask(b).cached == 220));
}

TEST_CASE("a request that fails for another cause deletes no state") {
    const Synthetic model(fixture("llama"));
    const TempFolder disk;
    const Tokens prompt = random_tokens(1, 200);
    fill_rows(model, "embed_tokens.weight", '\xff', 300);
    Life life(model, {disk.path, 1 << 30});
    life.ask(prompt);
    Request poisoned = {.prompt = joined(prompt, {300})}, unread = {.prompt = joined(prompt, {1})};
    CHECK_FAILS(generate(life.scheduler, poisoned), "not finite");
    fs::resize_file(life.runner.model.checkpoint.shards[0].file.path, 100);
    CHECK_FAILS(generate(life.scheduler, unread), "has shrunk");
    CHECK(Life(Synthetic(fixture("llama")), {disk.path, 1 << 30}).ask(prompt).cached == 200);
}

TEST_CASE("other people's files in the folder stay as they are, and those of version 1 go") {
    const Synthetic model(fixture("llama"));
    const TempFolder disk;
    fs::permissions(disk.path, fs::perms(0755));
    const std::string block(64, 'a'), record = "ids\1" + block;
    uint8_t hash[SHA256_DIGEST_LENGTH];
    SHA256(reinterpret_cast<const uint8_t*>(record.data()), record.size(), hash);
    std::string record_name = "0123456789abcdef-";
    for (const uint8_t byte : hash) record_name += strf("%02x", byte);
    const std::string others[] = {"thesis.txt", "x.1.tmp", std::string(64, 'b'), "0123456789abcdef-" + block};
    for (const std::string& name : others)
        REQUIRE_OK(write_file(disk.path + '/' + name, std::string(99999, 'x')));
    for (const std::string& name : {block, record_name})
        REQUIRE_OK(write_file(disk.path + '/' + name, record));
    Life life(model, {disk.path, 300'000});
    for (uint64_t seed = 0; seed < 4; seed++) life.ask(random_tokens(seed, 100));
    for (const std::string& name : others) CHECK(path_exists(disk.path + '/' + name));
    CHECK((!path_exists(disk.path + '/' + block) && !path_exists(disk.path + '/' + record_name)));
    CHECK(fs::status(disk.path).permissions() == fs::perms(0755));
}

TEST_CASE("the files hold no token ids, and each turn adds as much as the one before") {
    const Synthetic model(fixture("llama"));
    const TempFolder disk;
    Life life(model, {disk.path, 1 << 30});
    Tokens prompt;
    std::vector<int64_t> sizes;
    for (uint64_t turn = 0; turn < 5; turn++) {
        prompt = joined(prompt, random_tokens(turn, kPageRows));
        life.ask(prompt);
        sizes.push_back(folder_bytes(disk.path));
    }
    CHECK(sizes[4] - sizes[3] == sizes[2] - sizes[1]);
    for (const fs::directory_entry& entry : fs::directory_iterator(disk.path)) {
        std::string bytes;
        REQUIRE_OK(read_file(entry.path(), &bytes));
        CHECK(bytes.find(std::string_view(reinterpret_cast<const char*>(prompt.data()), 16)) == bytes.npos);
    }
}

TEST_CASE("a partial match counts in whole blocks, in memory and on disk") {
    const Synthetic model(fixture("llama"));
    const TempFolder disk;
    const Tokens secret = random_tokens(1, 150);
    Life life(model, {disk.path, 1 << 30});
    life.ask(secret);
    for (const int64_t known : {15, 128, 129, 143, 149}) {
        const Tokens guess = joined(Tokens(secret.begin(), secret.begin() + known), {400, 401});
        CHECK(Life(model, {disk.path, 1 << 30}).ask(guess).cached == known / 16 * 16);
        CHECK(life.ask(guess).cached == known / 16 * 16);
    }
}

TEST_CASE("state that is hit only in memory stays on disk, and is written again if it has gone") {
    const Synthetic model(fixture("kimi_k3"), {.layers = 4, .seed = 1});
    const TempFolder disk;
    const std::string path = disk.path + "/prefixes";
    const Tokens system = random_tokens(1, 130);
    Life(model, {disk.path + "/one", 1 << 30}).ask(joined(system, {1, 2}), 130);
    const PrefixSettings settings = {path, 3 * folder_bytes(disk.path + "/one")};
    Life life(model, settings);
    for (uint64_t seed = 2; seed < 10; seed++) life.ask(joined(system, random_tokens(seed, 4)), 130);
    CHECK(Life(model, settings).ask(joined(system, {400})).cached == 130);
    fs::remove_all(path);
    CHECK(life.ask(joined(system, {401})).cached == 130);
    CHECK(Life(model, settings).ask(joined(system, {402})).cached == 130);
}

TEST_CASE("a folder that cannot be written costs only the saving") {
    const Synthetic model(fixture("llama"));
    const TempFolder disk;
    Life life(model, {disk.path + "/gone", 1 << 30});
    fs::remove(disk.path + "/gone");
    REQUIRE_OK(write_file(disk.path + "/gone", "a file"));
    life.ask(random_tokens(1, 100));
    CHECK(life.ask(random_tokens(1, 100)).cached == 100);
    CHECK(Life(model, {model.path + "/config.json/x", 1 << 30}).ask(random_tokens(1, 100)).answer.size() ==
          4);
}

}  // namespace
}  // namespace spillway
