// Where a model's folder keeps its chat templates, and the special tokens that they may name.
#pragma once

#include <map>
#include <string>

#include "base/status.h"

namespace spillway {

struct TemplateFile {
    std::string path, source;  // the source is empty if there is no such template
};

struct TemplateFiles {
    TemplateFile standard;
    TemplateFile tool_use;                              // takes its place when a request has tools
    std::map<std::string, std::string> special_tokens;  // bos_token and the like
};

// As in transformers, chat_template.jinja goes before tokenizer_config.json.
Status read_template_files(const std::string& folder, TemplateFiles* files);

}  // namespace spillway
