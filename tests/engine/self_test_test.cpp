// The self-test, on fake GPUs that compute one op wrongly.
#include "engine/self_test.h"

#include "fake_gpu.h"
#include "runner.h"

namespace spillway {
namespace {

template <class SomeOp>
bool is_a(const Op& op) {
    return std::holds_alternative<SomeOp>(op);
}

struct Tested {
    Synthetic files{fixture("deepseek_v4"), {.layers = 4, .seed = 1}};
    FakeGpu fake;
    Runner runner{files.path, {.exact = true, .context = 64}, {.threads = 2}};
    std::vector<std::string> notices;
    int64_t test_launches = 0;

    explicit Tested(const FakeSettings& settings, const std::string& folder = "") : fake(settings) {
        const Tokens tokens = random_tokens(1, 24);
        const Logits want = runner.logits(tokens, 20);
        const PlanSettings given = runner.engine.plan.given;
        runner.close();
        add_fake_gpu(fake, runner.machine.devices);
        const Monitor monitor = collect_notices(&notices);
        test_gpus(runner.machine, runner.model.network, true, folder, monitor);
        test_launches = fake.launches;
        Plan plan;
        REQUIRE_OK(make_plan(runner.model, runner.machine, given, &plan));
        runner.reopen(plan);
        CHECK(errors(runner.logits(tokens, 20), want).back() < 2e-4);
    }

    int64_t layers() const { return gpu_layers(runner.engine.plan); }
    bool says(const char* text) const {
        return notices.size() == 1 && notices[0].find(text) != std::string::npos;
    }
};

}  // namespace

TEST_CASE("a sound GPU passes the self-test in silence") {
    const Tested t({});
    CHECK((t.notices.empty() && t.layers() == 4 && t.test_launches > 30));
}

TEST_CASE("a fast kernel that is wrong gives way to the plain one") {
    const Tested attention({.is_wrong = is_a<SparseAttentionOp>, .is_fast = &FastKernels::attention});
    CHECK((attention.says("fast attention gives way") && attention.layers() == 4));
    CHECK((!attention.fake.declined.matmul && !attention.fake.declined.indexer));
    const Tested matmul({.is_wrong = is_a<HeadMatmulOp>, .is_fast = &FastKernels::matmul});
    CHECK((matmul.says("fast matmuls give way") && matmul.layers() == 4));
}

TEST_CASE("a GPU with a wrong op keeps only experts, and one with wrong experts is not used") {
    for (const auto is_wrong : {is_a<RopeOp>, is_a<ReadStreamsOp>, is_a<MatmulOp>}) {
        const Tested t({.is_wrong = is_wrong});
        CHECK((t.says("runs only experts") && t.layers() == 0 && host_of(t.runner.machine) == 1));
    }
    const Tested t({.is_wrong = is_a<ExpertsOp>});
    CHECK((t.says("it is not used") && host_of(t.runner.machine) == 0));
}

TEST_CASE("a GPU whose experts differ from the CPU's in the last bit gets no mailbox") {
    const Tested t({.is_wrong = is_a<CombineOp>, .wrong_factor = 1 + 0x1p-23f});
    CHECK((t.says("to the bit") && t.layers() == 4 && !t.runner.machine.devices[0].follows_cpu));
}

TEST_CASE("a GPU that fails during the self-test is not used, and is tested again the next time") {
    const TempFolder cache;
    const Tested failing({.faulty_call = 40}, cache.path);
    CHECK((failing.says("injected fault") && host_of(failing.runner.machine) == 0));
    CHECK(Tested({}, cache.path).test_launches > 30);
}

TEST_CASE("a verdict is remembered") {
    const TempFolder cache;
    const FakeSettings settings = {.is_wrong = is_a<SparseAttentionOp>, .is_fast = &FastKernels::attention};
    CHECK(Tested(settings, cache.path).test_launches > 30);
    const Tested again(settings, cache.path);
    CHECK((again.test_launches == 0 && again.says("fast attention gives way")));
}

}  // namespace spillway
