#include "hub/hub.h"

#include <fcntl.h>
#include <openssl/evp.h>
#include <sys/file.h>
#include <unistd.h>

#include <map>
#include <random>
#include <thread>

#include "app/shell.h"
#include "base/file.h"
#include "base/os.h"
#include "hub/http.h"
#include "hub/inventory.h"
#include "server/http.h"
#include "store/gguf_writer.h"
#include "support.h"

namespace spillway {
namespace {

constexpr const char* kShard = "model-2.safetensors";
constexpr size_t kShardBytes = 100'000, kCutBytes = 30'000;

enum class Fault { none, drop, stall, ignore_range, busy, expired, page, corrupt, gated };

std::string seeded_bytes(unsigned seed) {
    std::minstd_rand random(seed);
    std::string data(kShardBytes, '\0');
    for (char& c : data) c = char(random());
    return data;
}

bool in_lfs(const std::string& path) {
    return path.ends_with(".safetensors") || path.ends_with(".onnx") || path.ends_with(".gguf");
}

std::string hash_of(const std::string& path, const std::string& data) {
    const std::string hashed = in_lfs(path) ? data : strf("blob %zu", data.size()) + '\0' + data;
    unsigned char hash[EVP_MAX_MD_SIZE];
    unsigned bytes = 0;
    EVP_Digest(hashed.data(), hashed.size(), hash, &bytes, in_lfs(path) ? EVP_sha256() : EVP_sha1(), nullptr);
    std::string hex;
    for (unsigned i = 0; i < bytes; i++) hex += strf("%02x", hash[i]);
    return hex;
}

struct Loopback {
    HttpServer server;
    std::string address;

    Loopback() {
        REQUIRE_OK(http_bind("127.0.0.1", 0, &server));
        address = strf("http://127.0.0.1:%d", server.port);
    }
    void start(std::function<HttpResponse(const HttpRequest&)> answer) {
        REQUIRE_OK(
            http_start(server, {}, {[](const HttpRequest&) { return std::nullopt; }, std::move(answer)}));
    }
};

// The model org/tiny, served as the hub does: a listing in two pages, small files behind a relative
// redirect, and LFS files from another server.
struct Hub {
    std::map<std::string, std::string> files{
        {"config.json", "{}"},
        {"tokenizer.json", "[]"},
        {"notes/read me#1.txt", "unexpected"},
        {"empty", ""},
        {"model.safetensors.index.json", R"({"a": "model-1.safetensors", "b": "model-2.safetensors"})"},
        {"model-1.safetensors", seeded_bytes(1)},
        {kShard, seeded_bytes(2)},
        {"pytorch_model.bin", "copy"},
        {"consolidated.safetensors", "copy"},
        {"onnx/model.onnx", "copy"},
        {"onnx/config.json", "copy"},
    };
    std::string commit = std::string(40, 'a'), extra_entries;
    std::string faulty_file = kShard;
    std::atomic<Fault> fault = Fault::none;
    std::atomic<int> faults_left = 1, requests = 0, shard_requests = 0, resumed_bytes = 0, leaked_tokens = 0;
    std::atomic<bool> cancel = false;
    std::string notices;
    Monitor monitor{&cancel, &notices, nullptr, [](void* context, std::string_view line) {
                        static_cast<std::string*>(context)->append(line);
                    }};
    TempFolder cache;
    std::string model = cache.path + "/models--org--tiny", folder;
    Loopback hub, cdn;
    HubSettings settings{hub.address, "secret", cache.path, "", false, 30, 0.001, 0};

    Hub();
    HttpResponse answer(const HttpRequest& request);
    HttpResponse list(const HttpRequest& request);
    HttpResponse send_lfs(const HttpRequest& request);

    Status pull(const std::string& name = "org/tiny") { return hub_pull(settings, name, monitor, &folder); }
    Status resolve(const std::string& name = "org/tiny", Fetch fetch = Fetch::everything) {
        return resolve_model(settings, name, fetch, monitor, &folder);
    }
    std::string shard_blob() { return model + "/blobs/" + hash_of(kShard, files[kShard]); }
    bool shard_is_right() { return contents(folder + "/" + kShard) == files[kShard]; }
    void leave_partial(const std::string& data) {
        REQUIRE_OK(make_folders(model + "/blobs"));
        REQUIRE_OK(write_file(shard_blob() + ".incomplete", data));
    }
};

Hub::Hub() {
    setenv("no_proxy", "127.0.0.1", 1);
    hub.start([this](const HttpRequest& request) { return answer(request); });
    cdn.start([this](const HttpRequest& request) { return send_lfs(request); });
}

HttpResponse Hub::answer(const HttpRequest& request) {
    const std::string &path = request.path, api = "/api/models/org/tiny/", files_at = "/org/tiny/resolve/";
    if (path == api + "revision/refs/pr/1") return {.body = R"({"sha": ")" + std::string(40, 'c') + "\"}"};
    if (path == api + "revision/main") {
        requests++;
        return {.status = request.header("Authorization") == "Bearer secret" ? 200 : 401,
                .body = R"({"sha": ")" + commit + "\"}"};
    }
    if (path.starts_with(api + "revision/"))
        return {.status = 404, .headers = {{"X-Error-Code", "RevisionNotFound"}}};
    if (path.starts_with(api + "tree/")) return list(request);
    if (path.starts_with("/small/")) return {.body = files.at(path.substr(7))};
    if (!path.starts_with(files_at)) return {.status = 404};
    if (fault == Fault::gated) return {.status = 403, .headers = {{"X-Error-Code", "GatedRepo"}}};
    const std::string name = url_encode(path.substr(files_at.size() + commit.size()), "/");
    return {.status = 302, .headers = {{"Location", (in_lfs(name) ? cdn.address : "/small") + name}}};
}

HttpResponse Hub::list(const HttpRequest& request) {
    const bool second_page = request.path.ends_with("/more");
    HttpResponse reply = {.body = "[" + extra_entries};
    if (!second_page) reply.headers = {{"Link", "<" + hub.address + request.path + "/more>; rel=\"next\""}};
    for (const auto& [path, data] : files) {
        if (in_lfs(path) != second_page) continue;
        const std::string content =
            strf(R"("size": %zu, "oid": "%s")", data.size(), hash_of(path, data).c_str());
        reply.body += strf(R"({"type": "file", "path": "%s", %s},)", path.c_str(),
                           (in_lfs(path) ? "\"lfs\": {" + content + "}" : content).c_str());
    }
    reply.body += R"({"type": "directory", "path": "onnx"}])";
    return reply;
}

HttpResponse Hub::send_lfs(const HttpRequest& request) {
    leaked_tokens += !request.header("Authorization").empty();
    const std::string name = request.path.substr(1), range = request.header("Range");
    const bool is_shard = name == faulty_file;
    shard_requests += is_shard;
    faults_left -= is_shard;
    const Fault now = is_shard && faults_left >= 0 ? fault.load() : Fault::none;
    if (now == Fault::busy || now == Fault::expired) return {.status = now == Fault::busy ? 503 : 403};
    if (now == Fault::page) return {.type = "text/html", .body = "<p>Please log in"};
    HttpResponse reply = {.body = files.at(name)};
    if (now == Fault::corrupt) reply.body.back() ^= 1;
    if (!range.empty()) resumed_bytes = atoi(range.c_str() + 6);
    if (!range.empty() && now != Fault::ignore_range) {
        reply.status = 206;
        reply.headers = {{"Content-Range", strf("bytes %d-%zu/%zu", +resumed_bytes, reply.body.size() - 1,
                                                reply.body.size())}};
        reply.body.erase(0, resumed_bytes);
    }
    if (now != Fault::drop && now != Fault::stall) return reply;
    reply.stream = [start = reply.body.substr(0, kCutBytes), now](const Send& send) {
        send(start);
        while (now == Fault::stall && send("")) usleep(10'000);
    };
    reply.body.clear();
    return reply;
}

}  // namespace

TEST_CASE_FIXTURE(Hub, "a pull writes the standard cache, without copies in other formats") {
    REQUIRE_OK(pull());
    CHECK(folder == model + "/snapshots/" + commit);
    CHECK(contents(model + "/refs/main") == commit);
    for (const auto& file : files) {
        const std::string path = folder + "/" + file.first;
        CHECK_MESSAGE((file.second == "copy" ? !path_exists(path) : contents(path) == file.second), path);
    }
    // The hash is that of `git hash-object /dev/null`.
    CHECK(std::filesystem::read_symlink(folder + "/empty") ==
          "../../blobs/e69de29bb2d1d6434b8b29ae775ad8c2e48c5391");
    CHECK(notices.starts_with("Downloading org/tiny (200 kB)"));
    CHECK(leaked_tokens == 0);
}

TEST_CASE_FIXTURE(Hub, "a model is completed when partial, and then needs no network") {
    REQUIRE_OK(resolve("org/tiny", Fetch::no_weights));
    CHECK(notices.empty());
    CHECK(shard_requests == 0);
    REQUIRE_OK(resolve());
    unlink(shard_blob().c_str());
    settings.offline = true;
    CHECK_FAILS(resolve(), "only part of org/tiny");
    settings.offline = false;
    REQUIRE_OK(resolve());

    requests = 0;
    for (const std::string& name : {std::string("org/tiny"), model, folder}) {
        REQUIRE_OK(resolve(name));
        CHECK(shard_is_right());
    }
    CHECK(requests == 0);
}

TEST_CASE_FIXTURE(Hub, "a download outlasts a bad network") {
    int expected_bytes = kCutBytes;
    SUBCASE("dropped") { fault = Fault::drop; }
    SUBCASE("stalled") {
        fault = Fault::stall;
        settings.stall_seconds = 0.3;
    }
    SUBCASE("busy") {
        fault = Fault::busy;
        faults_left = 3;
        expected_bytes = 0;
    }
    SUBCASE("refused by the CDN for a long time") {
        fault = Fault::expired;
        faults_left = 9;
        settings.outage_seconds = 600;
        expected_bytes = 0;
    }
    SUBCASE("answered with a page") {
        fault = Fault::page;
        expected_bytes = 0;
    }
    SUBCASE("garbled once") {
        fault = Fault::corrupt;
        expected_bytes = 0;
    }
    SUBCASE("killed earlier") { leave_partial(files[kShard].substr(0, kCutBytes)); }
    SUBCASE("with a wrong start on disk") { leave_partial(std::string(kCutBytes, 'x')); }
    SUBCASE("with too much on disk") {
        leave_partial(files[kShard] + "x");
        expected_bytes = 0;
    }
    SUBCASE("without ranges") {
        fault = Fault::ignore_range;
        leave_partial(files[kShard].substr(0, kCutBytes));
    }
    REQUIRE_OK(pull());
    CHECK(shard_is_right());
    CHECK(resumed_bytes == expected_bytes);
}

TEST_CASE_FIXTURE(Hub, "a download that fails says why and leaves no shard") {
    const auto entry = [](const char* path, int64_t bytes, char digit) {
        return strf(R"({"type": "file", "path": "%s", "lfs": {"size": %ld, "oid": "%s"}},)", path, bytes,
                    std::string(64, digit).c_str());
    };
    const char* words = "would leave the model's folder";
    faults_left = 100;
    SUBCASE("climbing path") { extra_entries = entry("a/../../x", 1, '0'); }
    SUBCASE("absolute path") { extra_entries = entry("/x", 1, '0'); }
    SUBCASE("path in a hash") {
        extra_entries = entry("x", 1, '/');
        words = "not a hash";
    }
    SUBCASE("path in a commit") {
        commit = "../x";
        words = "not a commit";
    }
    SUBCASE("garbled") {
        fault = Fault::corrupt;
        words = "does not match its hash";
    }
    SUBCASE("busy") {
        fault = Fault::busy;
        words = "HTTP 503";
    }
    SUBCASE("gated") {
        fault = Fault::gated;
        words = "accept its terms";
    }
    SUBCASE("private") {
        settings.token = "";
        words = "set HF_TOKEN";
    }
    SUBCASE("no config") {
        files.erase("config.json");
        words = "no config.json";
    }
    SUBCASE("no room") {
        for (int i = 0; i < 1000; i++) extra_entries += entry("x.safetensors", int64_t(1) << 45, '0');
        words = "are needed";
    }
    SUBCASE("refused by the caller") {
        settings.vet = [](const std::string& at, const std::vector<std::string>&) {
            return fail("config %s", contents(at + "/config.json").c_str());
        };
        words = "config {}";
    }
    CHECK_FAILS(pull(), words);
    CHECK_FALSE(path_exists(shard_blob()));
    CHECK_FALSE(path_exists(model + "/refs/main"));
}

TEST_CASE_FIXTURE(Hub, "a pull fetches only what is damaged or new") {
    REQUIRE_OK(pull());
    for (const std::string& damage : {std::string("short"), seeded_bytes(3)}) {
        REQUIRE_OK(write_file(shard_blob(), damage));
        REQUIRE_OK(pull());
        CHECK(shard_is_right());
    }
    commit = std::string(40, 'b');
    std::filesystem::remove(folder + "/tokenizer.json");
    REQUIRE_OK(resolve("org/tiny", Fetch::no_weights));
    CHECK(folder.ends_with(commit));
    CHECK(contents(model + "/refs/main") != commit);
    REQUIRE_OK(pull());
    CHECK(contents(model + "/refs/main") == commit);
    CHECK(shard_requests == 3);
}

TEST_CASE_FIXTURE(Hub, "a small file that someone has edited is kept beside the hub's") {
    REQUIRE_OK(pull());
    REQUIRE_OK(write_file(folder + "/config.json", R"({"mine": 1})"));
    REQUIRE_OK(pull());
    CHECK(contents(folder + "/config.json") == "{}");
    CHECK(contents(folder + "/config.json.changed") == R"({"mine": 1})");
}

TEST_CASE_FIXTURE(Hub, "a revision has its own snapshot, and is found again without the network") {
    REQUIRE_OK(pull());
    REQUIRE_OK(pull("org/tiny@refs/pr/1"));
    CHECK((contents(model + "/refs/main") == commit && shard_requests == 1));
    CHECK_FAILS(pull("org/tiny@nowhere"), "no such branch");
    for (const char* name : {"org/tiny@", "org/tiny@../x"}) CHECK(pull(name).outcome == Outcome::wrong_usage);
    settings.offline = true;
    for (const std::string& revision : {std::string("refs/pr/1"), std::string(40, 'c')}) {
        REQUIRE_OK(resolve("org/tiny@" + revision));
        CHECK(folder.ends_with(std::string(40, 'c')));
    }
    CHECK_FAILS(resolve("org/tiny@other"), "HF_HUB_OFFLINE");
}

TEST_CASE_FIXTURE(Hub, "shards are spread over drives, and later runs complete and repair them there") {
    const TempFolder drives;
    settings.drives = {drives.path + "/a", drives.path + "/b"};
    fault = Fault::busy;
    faults_left = 100;
    CHECK_FAILS(pull(), "HTTP 503");
    faults_left = 0;
    settings.drives = {};
    REQUIRE_OK(resolve());
    const auto home = [&](const char* name) {
        return std::filesystem::canonical(folder + "/" + name).string();
    };
    CHECK(home("model-1.safetensors").find("/a/models--org--tiny/") != std::string::npos);
    REQUIRE_OK(write_file(home(kShard), seeded_bytes(3)));
    REQUIRE_OK(pull());
    CHECK((shard_is_right() && home(kShard).find("/b/models--org--tiny/") != std::string::npos));
    std::filesystem::remove_all(drives.path + "/b");
    CHECK_FAILS(resolve(), "mount its drive");
}

TEST_CASE_FIXTURE(Hub, "cancelling ends any wait, and the next run goes on") {
    File lock;
    SUBCASE("for data") { fault = Fault::stall; }
    SUBCASE("for a retry") {
        fault = Fault::busy;
        settings.retry_seconds = 100;
    }
    SUBCASE("for another process") {
        const std::string locks = cache.path + "/.locks/models--org--tiny/";
        REQUIRE_OK(make_folders(locks));
        REQUIRE_OK(file_open(locks + hash_of(kShard, files[kShard]) + ".lock", O_RDWR | O_CREAT, &lock));
        REQUIRE(flock(lock.fd, LOCK_EX) == 0);
    }
    std::thread user([&] {
        while (lock.fd < 0 && shard_requests == 0) usleep(1000);
        usleep(200'000);
        cancel = true;
    });
    const double start_seconds = now_seconds();
    CHECK(resolve().outcome == Outcome::cancelled);
    CHECK(now_seconds() - start_seconds < 10);
    user.join();
    cancel = false;
    lock = File();
    REQUIRE_OK(resolve());
    CHECK(shard_is_right());
}

TEST_CASE_FIXTURE(Hub, "a mistyped model is named for what it is") {
    for (const char* path : {"./tiny", "tiny", "a/b/c", "../tiny", ""})
        CHECK_FAILS(resolve(path), "nor is that a hub id");
    CHECK_FAILS(resolve("org/tinny"), "no folder \"org/tinny\"");
    CHECK_FAILS(resolve(cache.path), "config.json is missing");
    CHECK(hub_pull(settings, "org/..", monitor, &folder).outcome == Outcome::wrong_usage);
    CHECK(std::filesystem::is_empty(cache.path));
}

TEST_CASE("hub settings follow huggingface_hub") {
    static std::map<std::string, std::string> variables;
    const auto lookup = [](const char* name) {
        return variables.contains(name) ? variables[name].c_str() : nullptr;
    };
    const TempFolder home;
    variables = {{"HOME", home.path}};
    CHECK(hub_settings(lookup).cache_folder == home.path + "/.cache/huggingface/hub");
    CHECK(hub_settings(lookup).endpoint == "https://huggingface.co");
    variables["XDG_CACHE_HOME"] = home.path + "/x";
    CHECK(hub_settings(lookup).cache_folder == home.path + "/x/huggingface/hub");
    variables["HF_HOME"] = "~/.";
    REQUIRE_OK(write_file(home.path + "/token", "from-file\n"));
    CHECK(hub_settings(lookup).token == "from-file");
    variables.insert(
        {{"HF_TOKEN", "t"}, {"HF_HUB_CACHE", "/c"}, {"HF_ENDPOINT", "http://e/"}, {"HF_HUB_OFFLINE", "Yes"}});
    const HubSettings all = hub_settings(lookup);
    CHECK((all.token == "t" && all.cache_folder == "/c" && all.endpoint == "http://e" && all.offline));
}

TEST_CASE_FIXTURE(Hub, "GGUF variants are compared and vetted by their headers, and fetched one by one") {
    GgufFile split = tiny_moe(Format::q4_0), unknown = tiny_moe();
    split.keys["general.description"] = std::string(300'000, 'x');  // more than the first request brings
    unknown.tensors[0].type = 3;
    files = {{"README.md", "text"},
             {"tiny-Q8_0.gguf", gguf_bytes(tiny_moe())},
             {"tiny-Q4_1.gguf", gguf_bytes(unknown)},
             {"mmproj-F16.gguf", "pictures"}};
    for (int number = 1; const GgufFile& part : split_in_three(split))
        files[strf("UD-Q4_0/tiny-UD-Q4_0-%05d-of-00003.gguf", number++)] = gguf_bytes(part);
    Shell sh;
    const auto spillway = [&](const std::string& words, const char* offline = "0") {
        return sh(strf("HF_ENDPOINT=%s HF_TOKEN=secret HF_HUB_CACHE=%s HF_HUB_OFFLINE=%s spillway %s",
                       hub.address.c_str(), cache.path.c_str(), offline, words.c_str()));
    };
    const auto printed = [&](const char* words) { return sh.out.find(words) != std::string::npos; };

    REQUIRE_MESSAGE(spillway("pull org/tiny") == 0, sh.err);
    CHECK_MESSAGE(
        (printed("\nUD-Q4_0 ") && printed("\nQ8_0 ") && printed(" tok/s\n") && printed("in the type Q4_1")),
        sh.out);
    CHECK((printed(human_bytes(std::ssize(files["tiny-Q8_0.gguf"])).c_str()) && !printed("F16 ")));
    CHECK((spillway("plan org/tiny:Q8_0 --json") == 0 && printed(R"("fits":true)")));
    CHECK((spillway("tokenize org/tiny:Q8_0 ab") == 0 && printed("[256]")));
    CHECK((spillway("pull org/tiny:Q4_1") == 1 && sh.said("no shard was fetched") && sh.said("type Q4_1")));
    for (const char* vague : {"run org/tiny Hi", "pull org/tiny:Q5_K"})
        CHECK((spillway(vague) == 1 && sh.said("Q4_1, Q8_0, UD-Q4_0")));
    CHECK(list_folder(model + "/blobs").empty());

    REQUIRE_MESSAGE(spillway("pull org/tiny@main:q4_0") == 0, sh.err);
    CHECK(sh.out.ends_with("/UD-Q4_0/tiny-UD-Q4_0-00001-of-00003.gguf\n"));
    CHECK(list_folder(model + "/blobs").size() == 3);
    commit = std::string(40, 'b');
    REQUIRE_MESSAGE(spillway("run org/tiny:Q8_0 Hi --max-tokens 2") == 0, sh.err);
    requests = 0;
    CHECK(spillway("run org/tiny:UD-Q4_0 Hi --max-tokens 2") == 0);
    CHECK(spillway("run org/tiny:q4_0 Hi --max-tokens 2", "1") == 0);
    CHECK((requests == 0 && leaked_tokens == 0));
}

TEST_CASE_FIXTURE(Hub, "a GGUF variant whose download broke off is listed, and can be removed alone") {
    faulty_file = "tiny-Q4_0.gguf";
    files = {{"tiny-Q8_0.gguf", gguf_bytes(tiny_moe())}, {faulty_file, gguf_bytes(tiny_moe(Format::q4_0))}};
    REQUIRE_OK(pull("org/tiny:Q8_0"));
    REQUIRE_OK(resolve("org/tiny:Q4_0", Fetch::no_weights));
    REQUIRE(stored_models(cache.path).size() == 1);
    fault = Fault::page;
    faults_left = 1000;
    REQUIRE(!pull("org/tiny:Q4_0").ok());
    REQUIRE(list_folder(model + "/blobs").size() == 2);

    StoredModel broken;
    REQUIRE_OK(find_stored_model(cache.path, "org/tiny:Q4_0", &broken));
    CHECK(!broken.is_whole);
    REQUIRE_OK(remove_stored_model(cache.path, broken));
    CHECK(list_folder(model + "/blobs").size() == 1);
    const std::vector<StoredModel> left = stored_models(cache.path);
    CHECK((left.size() == 1 && left[0].variant == "Q8_0" && left[0].is_whole));
}

}  // namespace spillway
