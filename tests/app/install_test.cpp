// The installed tree, and the manual's agreement with the options table.
#include <algorithm>

#include "app/manual.h"
#include "app/shell.h"

namespace spillway {

TEST_CASE("an installed tree works when moved and without its build, and is removed without other files") {
    Shell sh;
    const std::string install = "\"$F/../../tools/install.sh\" ";
    REQUIRE(sh("mkdir -p b 'a b/bin' && cp \"$(command -v spillway)\" b && touch 'a b/bin/glm5' "
               "b/libspillway-cuda.so && " +
               install + "b 'a b' && mv b/libspillway-cuda.so b/libspillway-hip.so && " + install +
               "b 'a b' && rm -r b && mv 'a b' p") == 0);
    REQUIRE(sh("p/bin/spillway --version") == 0);
    CHECK(sh.out.find("backends: hip cpu\n") != std::string::npos);
    REQUIRE(sh("spillway synth \"$F/kimi_k3\" m && echo Hi | K3_HIP=1 p/bin/kimi_k3 m --max-tokens 2") == 0);
    CHECK((sh.said("/p/lib/spillway/libspillway-hip.so") && sh.said("tok/s")));
    CHECK(sh("spillway --generate man | cmp - p/share/man/man1/spillway.1") == 0);
    REQUIRE(sh("touch p/lib/spillway/mine && " + install + "--remove p && find p ! -type d | sort") == 0);
    CHECK(sh.out == "p/bin/glm5\np/lib/spillway/mine\n");
}

TEST_CASE("bash completes commands, their own options, values and models") {
    Shell sh;
    REQUIRE(sh("spillway --generate bash >completion && mkdir kimi-mine") == 0);
    const auto offers = [&](const char* words) {
        REQUIRE(
            sh(strf(
                R"(bash -c '. ./completion; COMP_WORDS=(spillway %s); COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
                           _spillway spillway "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"; echo -n "${COMPREPLY[*]}"')",
                words)) == 0);
        return sh.out;
    };
    CHECK(offers("p") == "pull plan perplexity");
    CHECK(offers("serve m --po") == "--port");
    CHECK(offers("chat m --po").empty());
    CHECK(offers("run m --draft \"\"") == "auto off");
    CHECK(offers("run m --dense-format = q") == "q8 q4");
    CHECK(offers("chat kimi") == "kimi-k3.1-pro kimi-k3 kimi-mine");
    CHECK((sh("spillway --generate csh") == 2 && sh.said("man, bash, zsh or fish")));
}

TEST_CASE("the man page, the completions and docs/commands.md name the options of the table and no others") {
    std::vector<std::string> names;
    for (const Option& option : all_options()) names.push_back(strf("--%s\n", option.name));
    std::ranges::sort(names);
    std::string want;
    for (const std::string& name : names) want += name;
    Shell sh;
    for (const std::string text :
         {"spillway --generate man | tr -d '\\\\' | sed 's/f[BI]/ /g'", "spillway --generate bash",
          "spillway --generate zsh", "spillway --generate fish | sed 's/ -l / --/'",
          "cat \"$F/../../docs/commands.md\""}) {
        INFO(text);
        REQUIRE(sh("export LC_ALL=C; " + text +
                   " | grep -oe '--[a-z][a-z-]*' | grep -vxEe '--(help|version|generate)' | sort -u") == 0);
        CHECK(sh.out == want);
    }
}

}  // namespace spillway
