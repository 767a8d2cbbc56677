// The environment, read as huggingface_hub reads it.
#include <strings.h>

#include "base/file.h"
#include "base/text_file.h"
#include "hub/hub.h"

namespace spillway {

using Lookup = const char* (*)(const char* name);

static std::string variable(Lookup lookup, const char* name, const std::string& fallback = "") {
    const char* value = lookup(name);
    return value && *value ? value : fallback;
}

// Empty if it would lie under a `fallback` that is itself unknown.
static std::string path_variable(Lookup lookup, const char* name, const std::string& fallback,
                                 const char* below) {
    const std::string path = variable(lookup, name, fallback.empty() ? "" : fallback + below);
    return expand_home(path, lookup("HOME"));
}

static std::string find_token(Lookup lookup, const std::string& hub_home) {
    std::string token = variable(lookup, "HF_TOKEN");
    const std::string path = path_variable(lookup, "HF_TOKEN_PATH", hub_home, "/token");
    if (token.empty() && !read_text_file(path, &token).ok()) return "";
    std::erase_if(token, [](unsigned char c) { return c <= ' '; });  // a line break would end its header
    return token;
}

// A libcurl that travels in the archive knows only where Debian keeps certificates.
static std::string find_certificates(Lookup lookup) {
    for (const char* name : {"SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"})
        if (std::string path = variable(lookup, name); !path.empty()) return path;
    for (const char* path : {"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt",
                             "/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem"})
        if (path_exists(path)) return path;
    return "";
}

static bool is_true(const std::string& value) {
    for (const char* word : {"1", "on", "yes", "true"})
        if (strcasecmp(value.c_str(), word) == 0) return true;
    return false;
}

HubSettings hub_settings(Lookup lookup) {
    const std::string caches = path_variable(lookup, "XDG_CACHE_HOME", variable(lookup, "HOME"), "/.cache");
    const std::string hub_home = path_variable(lookup, "HF_HOME", caches, "/huggingface");
    HubSettings settings{
        .endpoint = variable(lookup, "HF_ENDPOINT", "https://huggingface.co"),
        .token = find_token(lookup, hub_home),
        .cache_folder = path_variable(lookup, "HF_HUB_CACHE", hub_home, "/hub"),
        .ca_file = find_certificates(lookup),
        .offline = is_true(variable(lookup, "HF_HUB_OFFLINE")),
    };
    while (settings.endpoint.ends_with('/')) settings.endpoint.pop_back();
    return settings;
}

}  // namespace spillway
