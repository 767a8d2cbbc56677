#include "fuzz/target.h"
#include "support.h"

namespace spillway::fuzz {

TEST_CASE("each parser accepts its seeds, and accepts or explains their mutants") {
    constexpr uint64_t kMutants = 300;
    for (const Target* target : kTargets) {
        const std::string name = target->name;
        CAPTURE(name);
        const TempFolder folder;
        const std::vector<std::string> seeds = target->prepare(folder.path);
        for (const std::string& seed : seeds) {
            CAPTURE(seed);
            REQUIRE_OK(target->run(folder.path, seed));
        }
        uint64_t refused = 0;
        for (uint64_t round = 1; round <= kMutants; round++) {
            const std::string mutant = mutate(seeds[round % seeds.size()], round);
            CAPTURE(mutant);
            const Status status = target->run(folder.path, mutant);
            CHECK(status.ok() == status.message.empty());
            refused += !status.ok();
        }
        CHECK(refused > 0);
        CHECK(refused < kMutants);
    }
}

}  // namespace spillway::fuzz
