// Short chat templates with the habits of the real ones whose names they have.
#pragma once

#include <string>

namespace spillway::chat_tests {

// It knows nothing of tools.
inline const std::string kChatml = R"({% for m in messages %}<|im_start|>{{ m.role }}
{{ m.content }}<|im_end|>
{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }})";

inline const std::string kQwenTurns = R"({% if tools %}<|im_start|>system
Put {"name": N, "arguments": A} in <tool_call>: {{ tools | tojson }}<|im_end|>
{% endif %}
{% for m in messages %}<|im_start|>{{ m.role }}
{% if m.role == 'assistant' and not messages[loop.index:] | selectattr('role', 'eq', 'user') | list %}<think>
{{ m.reasoning_content | trim('\n') }}
</think>

{% endif %}{{ m.content }}
{%- for call in m.tool_calls %}{{ '\n' if m.content or not loop.first }}<tool_call>
{{ call.function | tojson }}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
)";
inline const std::string kQwen3 =
    kQwenTurns + R"({{ '<think>\n\n</think>\n\n' if not enable_thinking }}{% endif %})";
inline const std::string kQwen3Thinking = kQwenTurns + "<think>\n{% endif %}";

// One call a turn, and the tools in whatever message comes first.
inline const std::string kLlama3 = R"(<|begin_of_text|>
{%- macro turn(role, text) %}<|start_header_id|>{{ role }}<|end_header_id|>{{ text | trim }}<|eot_id|>{% endmacro %}
{%- if messages[0].role == 'system' %}{{ turn('system', messages[0].content) }}{% set messages = messages[1:] %}{% endif %}
{%- if tools %}{{ turn('user', tools | tojson + messages[0].content) }}{% set messages = messages[1:] %}{% endif %}
{%- for m in messages %}
  {%- if m.tool_calls | length > 1 %}{{ raise_exception('one call at a time') }}{% endif %}
  {%- set f = m.tool_calls[0].function if m.tool_calls %}
  {{- turn('ipython' if m.role == 'tool' else m.role, {'name': f.name, 'parameters': f.arguments} | tojson if f else m.content) }}
{%- endfor %}{{ '<|start_header_id|>assistant<|end_header_id|>' if add_generation_prompt }})";

// It lists tools, and passes over calls.
inline const std::string kGranite = R"(
{%- set own = [{'role': 'system', 'content': 'It is ' + strftime_now('%Y') + '.'}] if messages[0].role != 'system' else [] %}
{%- for m in own + ([{'role': 'tools', 'content': '<|tool_call|>' + tools | tojson}] if tools else []) + messages -%}
<|start_of_role|>{{ m.role }}<|end_of_role|>{{ m.content }}<|end_of_text|>
{%- endfor %}{{ '<|start_of_role|>assistant<|end_of_role|>' if add_generation_prompt }})";

// The user and the assistant take turns, and nobody else speaks.
inline const std::string kStrict = R"({% for m in messages %}
{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}{{ raise_exception('roles must alternate') }}{% endif %}
{% endfor %})" + kChatml;

}  // namespace spillway::chat_tests
