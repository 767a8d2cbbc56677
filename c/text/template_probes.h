// Learning a chat format from its template, by running that on small conversations.
#pragma once

#include "text/chat.h"
#include "text/template_files.h"

namespace spillway {

// Sets all of *format, except that stop_ids gets only the token that ends an assistant's turn.
Status learn_template(const TemplateFiles& files, const Tokenizer& tokenizer, ChatFormat* format);

}  // namespace spillway
