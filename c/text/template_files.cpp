#include "text/template_files.h"

#include "base/file.h"
#include "base/text_file.h"
#include "store/gguf.h"
#include "store/gguf_files.h"
#include "text/json_list.h"

namespace spillway {

// A token is its text, or an object that holds it.
static void read_special_tokens(const Fields& f, TemplateFiles* files) {
    for (const auto& [key, value] : f.object->items()) {
        if (!key.ends_with("_token")) continue;
        if (value.is_string()) files->special_tokens[key] = value;
        if (value.is_object()) files->special_tokens[key] = text(section(f, key.c_str()), "content");
    }
}

// The field is one template, or a list or an object of named ones.
static void read_templates(const Fields& f, const std::string& path, TemplateFiles* files) {
    if (!has(f, "chat_template")) return;
    if ((*f.object)["chat_template"].is_object()) {
        files->standard = {path, text(section(f, "chat_template"), "default", "")};
        files->tool_use = {path, text(section(f, "chat_template"), "tool_use", "")};
        return;
    }
    if (!(*f.object)["chat_template"].is_array()) {
        files->standard = {path, text(f, "chat_template")};
        return;
    }
    for (const Fields& named : objects(f, "chat_template")) {
        if (text(named, "name") == "default") files->standard = {path, text(named, "template")};
        if (text(named, "name") == "tool_use") files->tool_use = {path, text(named, "template")};
    }
}

static Status read_config(const std::string& path, TemplateFiles* files) {
    if (!path_exists(path)) return {};
    Json config;
    TRY(read_json(path, &config));
    Status status;
    const Fields f = fields_of(config, path, &status);
    TRY(status);
    read_special_tokens(f, files);
    read_templates(f, path, files);
    return status;
}

static Status read_jinja(const std::string& path, TemplateFile* file) {
    if (!path_exists(path)) return {};
    file->path = path;
    return read_text_file(path, &file->source);
}

static Status read_gguf(const std::string& path, TemplateFiles* files) {
    Json metadata;
    TRY(read_gguf_metadata(path, GgufLists::all, &metadata));
    Status status;
    const Fields f = fields_of(metadata, path, &status);
    files->standard = {path, text(f, "tokenizer.chat_template", "")};
    files->tool_use = {path, text(f, "tokenizer.chat_template.tool_use", "")};
    const Json& tokens = metadata["tokenizer.ggml.tokens"];
    for (const auto& [gguf, name] : {std::pair("bos", "bos_token"),
                                     {"eos", "eos_token"},
                                     {"unknown", "unk_token"},
                                     {"padding", "pad_token"}}) {
        const auto id =
            size_t(integer(f, strf("tokenizer.ggml.%s_token_id", gguf).c_str(), -1, UINT32_MAX, -1));
        if (tokens.is_array() && id < tokens.size() && tokens[id].is_string())
            files->special_tokens[name] = tokens[id];
    }
    return status;
}

Status read_template_files(const std::string& folder, TemplateFiles* files) {
    *files = {};
    if (is_gguf(folder)) return read_gguf(folder, files);
    TRY(read_config(folder + "/special_tokens_map.json", files));
    TRY(read_config(folder + "/tokenizer_config.json", files));
    if (path_exists(folder + "/chat_template.jinja")) files->tool_use = {};
    TRY(read_jinja(folder + "/chat_template.jinja", &files->standard));
    return read_jinja(folder + "/additional_chat_templates/tool_use.jinja", &files->tool_use);
}

}  // namespace spillway
