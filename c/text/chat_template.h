// Telling which chat format a model's Jinja template describes. The template is read, never run.
#pragma once

#include <string>

#include "text/chat.h"

namespace spillway {

// Both read chat_template.jinja, or else tokenizer_config.json, and set all of *format but the stop ids.
Status recognise_chat_template(const std::string& folder, ChatFormat* format);
Status recognise_glm_template(const std::string& folder, ChatFormat* format);

}  // namespace spillway
