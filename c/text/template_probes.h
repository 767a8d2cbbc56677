// Learning a chat format from its template, by running that on small conversations.
#pragma once

#include "text/chat.h"
#include "text/template_files.h"

namespace spillway {

// Sets all of *format. The stop ids are only that of the token which ends an assistant's turn.
Status learn_template(const TemplateFiles& files, const Tokenizer& tokenizer, ChatFormat* format);

}  // namespace spillway
