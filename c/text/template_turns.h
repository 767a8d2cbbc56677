// A conversation as the `messages` of a template, fitted to what that template can write.
#pragma once

#include "text/render.h"

namespace spillway {

// Besides jinja's own marks: the text of the user's first message, and the place where a prefill ends.
constexpr jinja::Mark kFirstQuestion = 2, kPrefillEnd = 3;

// `tools` is the list of those that are offered, or none.
jinja::Value template_messages(jinja::Context& c, const TemplateSkills& skills, const Rendering& r,
                               const jinja::Value& tools);

}  // namespace spillway
