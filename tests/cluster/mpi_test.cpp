// The program under mpirun, over TCP. Each job has a network namespace with only a loopback, since MPI
// listens on every address that it finds.
#include <nlohmann/json.hpp>

#include "app/shell.h"
#include "device/build_id.h"
#include "device/library.h"
#include "runner.h"

namespace spillway {

static bool lacks_mpi() {
    const char* demanded = getenv("SPILLWAY_TEST_BACKENDS");
    if (demanded && strstr(demanded, "mpi")) return false;
    static const bool can_launch =
        library_is_built("mpi") && system(
                                       "(mpirun --version | grep 'Open MPI' && PATH=$PATH:/sbin unshare -rn "
                                       "ip link set lo up) >/dev/null 2>&1") == 0;
    return !can_launch;
}

// The rest of mpirun's arguments follow.
constexpr const char* kMpirun =
    "PATH=$PATH:/sbin timeout -k 5 120 unshare -rn sh -c 'ip link set lo up && exec \"$@\"' - mpirun "
    "--allow-run-as-root "
    "--oversubscribe --mca pml ob1 --mca btl self,tcp --mca btl_tcp_if_include lo ";

namespace {

struct Launcher : Shell {
    int mpirun(const std::string& arguments) { return (*this)(kMpirun + arguments); }

    Json statistics(int ranks, const std::string& arguments) {
        const std::string command = "spillway " + arguments + " --backends cpu --ram 512M --rank-timeout 60";
        const int status = ranks == 1 ? (*this)(command) : mpirun(strf("-n %d ", ranks) + command);
        REQUIRE_MESSAGE(status == 0, err);
        return Json::parse(out);
    }

    // Rank 1 gets the signal once rank 0 has written 20 bytes. Rank 0 reads one line before that and one
    // after. `out` is its own standard output, which mpirun may mix with its errors.
    int interrupt(const std::string& options, const char* signal, const std::string& command) {
        REQUIRE_OK(write_file(path + "/rank-0", "exec " + command + " <lines >text"));
        REQUIRE_OK(write_file(path + "/rank-1", "echo $$ >pid; exec " + command));
        REQUIRE_OK(
            write_file(path + "/user", strf("exec 3>lines <text; echo one >&3; dd bs=1 count=20 status=none\n"
                                            "kill -%s $(cat pid); echo two >&3; exec cat 3>&-",
                                            signal)));
        return (*this)("mkfifo lines text; timeout 130 sh user & " + (kMpirun + options) +
                       " -n 1 sh rank-0 : -n 1 sh rank-1 : -n 1 " + command +
                       " >&2; status=$?; wait; exit $status");
    }
};

}  // namespace

TEST_CASE("three ranks give every family's reference logits" * doctest::skip(lacks_mpi())) {
    std::set<const Family*> families;
    for (const std::string& name : list_folder(fixture(""))) {
        if (!path_exists(fixture(name) + "/logits.npy")) continue;
        INFO(name);
        const Synthetic model(fixture(name));
        const Runner alone(model.path);
        Launcher sh;
        const Json report = sh.statistics(
            3, strf("logits %s --tokens $F/%s/tokens.json --out l.npy --exact --step 37 --shares 1,1,1",
                    model.path.c_str(), name.c_str()));
        const size_t rows = report["prompt_tokens"];
        CHECK(
            errors(npy_rows(sh.path + "/l.npy", rows), npy_rows(fixture(name) + "/logits.npy", rows)).back() <
            2e-4);
        const bool is_mixture = alone.engine.plan.profile.routed_layers > 0;
        for (const int rank : {1, 2}) CHECK((report["devices"][rank]["experts"] > 0) == is_mixture);
        CHECK((report["fallbacks"] == 0 && sh.said("the other ranks are idle") != is_mixture));
        families.insert(alone.model.family);
    }
    CHECK(families.size() == std::size(kFamilies));
}

TEST_CASE("ranks give the bits of one process on every run, whatever their shares" *
          doctest::skip(lacks_mpi())) {
    Launcher sh;
    REQUIRE(sh("spillway synth $F/glm5 m --experts 12 --draft-head") == 0);
    const std::string logits = "logits m --tokens $F/glm5/tokens.json --expert-format q4 --out ";
    sh.statistics(1, logits + "want.npy");
    CHECK(sh.statistics(3, logits + "got.npy --shares 1,4,2")["experts"]["remote"] > 0);
    CHECK(sh("cmp want.npy got.npy") == 0);

    const std::string run =
        "run m Hello --json --seed 7 --temperature 1 --ignore-eos --max-tokens 24 --draft 2";
    const Json want = sh.statistics(1, run);
    CHECK((want["experts"]["remote"] == 0 && want["drafted"] > 0));
    for (const char* shares : {"", "", " --shares 0,1,1"}) {
        const Json got = sh.statistics(3, run + shares);
        CHECK((got["tokens"] == want["tokens"] && got["experts"]["remote"] > 0));
    }
}

TEST_CASE("a rank that is stopped mid-answer changes no token" * doctest::skip(lacks_mpi())) {
    Launcher sh;
    const std::string run =
        "spillway run m --tokens ids --seed 7 --temperature 1 --ignore-eos --max-tokens 1500 "
        "--backends cpu --ram 512M --rank-timeout 3";
    REQUIRE(sh("spillway synth $F/kimi_k3 m --layers 3 && rm m/tok* m/*.model; echo [1,2,3] >ids "
               "&& " +
               run) == 0);
    const std::string want = sh.out;
    REQUIRE(std::ranges::count(want, ' ') == 1499);
    CHECK(sh.interrupt("", "STOP", run + " --shares 1,1,1") == 0);
    CHECK(sh.out == want);
    CHECK_MESSAGE(sh.said("it did not answer within 3 s"), sh.err);
    CHECK(sh.err.find("going on without rank 1") == sh.err.rfind("going on without"));
}

TEST_CASE("a rank that is killed is outlived, or else leaves the saved state whole" *
          doctest::skip(lacks_mpi())) {
    Launcher sh;
    const bool can_outlive = sh("mpirun --version | grep -E 'MPI\\) [5-9]'") == 0;
    const std::string chat =
        "spillway chat m --seed 1 --temperature 1 --think off --backends cpu --ram 512M --rank-timeout 60 "
        "--max-tokens ";
    REQUIRE(sh("spillway synth $F/kimi_k3 m --layers 3 && echo Hello | " + chat + "2") == 0);
    REQUIRE(sh("mkdir alone && cp -r cache data alone && printf 'one\\ntwo\\n' | "
               "XDG_CACHE_HOME=$PWD/alone/cache XDG_DATA_HOME=$PWD/alone/data " +
               chat + "40 --resume last") == 0);
    const std::string want = sh.out;
    const int status =
        sh.interrupt(can_outlive ? "--with-ft ulfm" : "", "KILL", chat + "40 --resume last --shares 1,1,1");
    INFO(sh.err);
    if (can_outlive)
        CHECK((sh.out == want && sh.said("going on without rank 1")));
    else
        CHECK((status != 0 && sh.said("rank 1") && sh.said("signal 9")));
    REQUIRE(sh("echo More | " + chat + "2 --resume last") == 0);
    CHECK((sh.said(can_outlive ? ": 6 messages" : " messages") && sh.said(" cached") &&
           !sh.said(", 0 cached")));
}

TEST_CASE("a rank with other weights or another build is named" * doctest::skip(lacks_mpi())) {
    Launcher sh;
    REQUIRE(sh("spillway synth $F/kimi_k3 m && cp -r m n && shard=$(ls n/*.safetensors | sed -n 3p) && "
               "printf %s $shard && "
               "printf 'spillway' | dd of=$shard bs=1 seek=50000 conv=notrunc status=none") == 0);
    const std::string shard = sh.out, good = " spillway run m Hi --max-tokens 1 --ram 512M ";
    CHECK(sh.mpirun("-n 2" + good + ": -n 1 spillway run n Hi") == 1);
    CHECK_MESSAGE((sh.said("error: rank 2 on") && sh.said((shard + " differs").c_str())), sh.err);
    CHECK(sh.mpirun("-n 1" + good + ": -n 1 spillway run ./absent Hi") == 1);
    CHECK_MESSAGE((sh.said("error: rank 1 on") && sh.said("absent")), sh.err);
    CHECK((sh.mpirun("-n 2" + good + "--shares 1,2,3") == 2 && sh.said("of which there are 2")));

    REQUIRE(sh("mkdir other && cp \"$(command -v spillway)\" other") == 0);
    CHECK((sh.mpirun("-n 2 other/spillway run m Hi") == 1 && sh.said("this build has no MPI backend")));
    const std::string id = spillway_build_id(), other_id = id.substr(0, id.size() - 5) + "other";
    for (const char* name : {"/spillway", "/libspillway-mpi.so"}) {
        std::string program;
        REQUIRE_OK(read_file(executable_folder() + name, &program));
        REQUIRE(program.find(id) != program.npos);
        REQUIRE_OK(
            write_file(sh.path + "/other" + name, program.replace(program.find(id), id.size(), other_id)));
    }
    REQUIRE(sh("chmod +x other/spillway") == 0);
    CHECK(sh.mpirun("-n 1" + good + ": -n 1 other/spillway run m Hi") == 1);
    CHECK_MESSAGE((sh.said("error: rank 1 on") && sh.said(("has build " + other_id).c_str())), sh.err);
}

TEST_CASE("a rank that is alone on its host takes all cores, though it was bound to one" *
          doctest::skip(lacks_mpi())) {
    Launcher sh;
    const std::string plan = "spillway plan $F/kimi_k3/config.json --backends cpu --ram 512M --json";
    REQUIRE_OK(write_file(sh.path + "/rank", "F=$1; hostname host$OMPI_COMM_WORLD_RANK; exec " + plan));
    REQUIRE_MESSAGE(sh.mpirun("--bind-to core:overload-allowed -n 2 unshare -u sh rank $F") == 0, sh.err);
    Machine machine;
    REQUIRE_OK(machine_open({}, {}, &machine));
    const Json other = Json::parse(sh.out)["ranks"][1];
    CHECK(other["name"] == "rank 1 on host1");
    CHECK(other["devices"].get<std::string>().ends_with(strf(", %d threads", pool_threads(machine.pool))));
}

TEST_CASE("plan shows every rank, and chat goes on after a failed line" * doctest::skip(lacks_mpi())) {
    Launcher sh;
    const Json plan = sh.statistics(3, "plan $F/kimi_k3/config.json --json");
    REQUIRE(plan["ranks"].size() == 3);
    for (const Json& rank : plan["ranks"]) CHECK((rank["share"] > 0 && rank["experts"]["ram_bytes"] > 0));
    CHECK((plan["ranks"][2]["round_trip_s"] > 0 && plan["expected_decode_tok_s"] > 0));

    const std::string chat = "spillway chat m --max-tokens 8 --seed 1 --think off --backends cpu --ram 512M";
    REQUIRE(sh("spillway synth $F/kimi_k3 m && printf 'one\\ntwo\\n' | " + chat) == 0);
    const std::string want = sh.out;
    REQUIRE(sh("printf 'one\\n/resume absent\\ntwo\\n' >in") == 0);
    CHECK(sh.mpirun("-n 2 sh -c 'exec " + chat + " --shares 1,1 >>text' <in") == 1);
    CHECK((sh.said("and 1 more rank") && sh.said("> ") && sh.said("absent")));
    CHECK((sh("cat text") == 0 && sh.out == want));
}

}  // namespace spillway
