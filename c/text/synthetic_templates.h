// The chat templates of synthetic checkpoints. They write the vendors' formats, with shorter instructions
// where those are long.
#pragma once

namespace spillway {

constexpr const char* kChatmlTemplate =
    R"({% for message in messages %})"
    R"({{ '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n' }})"
    R"({% endfor %})"
    R"({% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %})";

// GLM-5's format, or with `efforts` set before it, GLM-5.3's.
constexpr const char* kGlmTemplate = R"([gMASK]<sop>
{%- if efforts %}<|system|>Reasoning Effort: {{ efforts.get(reasoning_effort, 'Max') }}{% endif %}
{%- if tools %}<|system|>
# Tools

You may call one or more functions to assist with the user query.

You are provided with function signatures within <tools></tools> XML tags:
<tools>
{% for tool in tools %}{{ tool | tojson }}
{% endfor %}</tools>

For each function call, output the function name and arguments within the following XML format:
<tool_call>{function-name}
{%- for n in '12' %}<arg_key>{arg-key-{{ n }}}</arg_key><arg_value>{arg-value-{{ n }}}</arg_value>
{%- endfor %}...</tool_call>
{%- endif %}
{%- set last = namespace(question=-1) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set last.question = loop.index0 %}{% endif %}{% endfor %}
{%- for m in messages %}
  {%- if m.role == 'tool' %}
    {{- '<|observation|>' if loop.first or loop.previtem.role != 'tool' -}}
    <tool_response>{{ m.content }}</tool_response>
  {%- elif m.role == 'assistant' %}<|assistant|>
    {%- if efforts -%}
      <think>{{ m.reasoning_content if loop.index0 > last.question or not clear_thinking }}
    {%- elif m.reasoning_content and (loop.index0 > last.question or clear_thinking is false) -%}
      <think>{{ m.reasoning_content | trim }}
    {%- endif %}</think>{{ m.content | trim }}
    {%- for call in m.tool_calls %}<tool_call>{{ call.function.name }}
      {%- for key, value in call.function.arguments | items -%}
        <arg_key>{{ key }}</arg_key><arg_value>{{ value if value is string else value | tojson }}</arg_value>
      {%- endfor %}</tool_call>
    {%- endfor %}
  {%- else %}<|{{ m.role }}|>{{ m.content }}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}<|assistant|>{{ '</think>' if enable_thinking is false and not efforts else '<think>' }}{% endif %})";
constexpr const char* kGlmEfforts = "{% set efforts = {'low': 'Low', 'high': 'High'} %}";

// Qwen3.5's format, or with `efforts` set before it, Qwen3.8's, which also keeps earlier reasoning.
constexpr const char* kQwenTemplate = R"(
{%- set thinks = enable_thinking is not false %}
{%- set chat = namespace(system=[], question=-1) %}
{%- if efforts and thinks and reasoning_effort | default('xhigh') not in efforts %}
  {{- raise_exception('the effort is none of ' + efforts | join(', ')) }}
{%- elif efforts and thinks and reasoning_effort != 'medium' %}
  {%- set chat.system = ['Reasoning effort is set to ' + reasoning_effort | default('xhigh') + '.'] %}
{%- endif %}
{%- if tools %}
  {%- set chat.system = chat.system + ['# Tools\n\n<tools>\n' + tools | map('tojson') | join('\n') + '\n</tools>'] %}
{%- endif %}
{%- for m in messages %}
  {%- if m.role == 'system' and not loop.first %}{{ raise_exception('only the first message may be the system') }}{% endif %}
  {%- if m.role == 'system' %}{% set chat.system = chat.system + [m.content | trim] %}{% endif %}
  {%- if m.role == 'user' %}{% set chat.question = loop.index0 %}{% endif %}
{%- endfor %}
{%- if chat.system %}{{ '<|im_start|>system\n' + chat.system | join('\n\n') + '<|im_end|>\n' }}{% endif %}
{%- for m in messages %}
  {%- if m.role == 'tool' %}
    {{- '<|im_start|>user' if loop.first or loop.previtem.role != 'tool' }}
    {{- '\n<tool_response>\n' + m.content | trim + '\n</tool_response>' }}
    {{- '<|im_end|>\n' if loop.last or loop.nextitem.role != 'tool' }}
  {%- elif m.role != 'system' %}
    {{- '<|im_start|>' + m.role + '\n' }}
    {%- if m.role == 'assistant' and (loop.index0 > chat.question or preserve_thinking | default(efforts is defined)) %}
      {{- '<think>\n' + m.reasoning_content | default('') | trim + '\n</think>\n\n' }}
    {%- endif %}
    {{- m.content | trim }}
    {%- for call in m.tool_calls %}
      {{- '\n' if not loop.first else '\n\n' if m.content | trim }}
      {{- '<tool_call>\n<function=' + call.function.name + '>\n' }}
      {%- for key, value in call.function.arguments | items %}
        {{- '<parameter=' + key + '>\n' + (value if value is string else value | tojson) + '\n</parameter>\n' }}
      {%- endfor %}
      {{- '</function>\n</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n<think>\n' }}{{ '\n</think>\n\n' if not thinks }}{% endif %})";
constexpr const char* kQwenEfforts = "{% set efforts = ['low', 'medium', 'xhigh'] %}";

constexpr const char* kHy4Template = R"(
{%- macro tag(name) %}<{{ name }}:opensource>{% endmacro %}
{%- macro wrapped(name, text) %}{{ tag(name) }}{{ text }}{{ tag('/' + name) }}{% endmacro %}
{%- macro opening(role) %}<｜hy_start:opensource｜>{{ role }}<｜hy_middle:opensource｜>{% endmacro %}
{%- set end, thinks = '<｜hy_end:opensource｜>', reasoning_effort != 'no_think' %}
{%- set last = namespace(question=-1) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set last.question = loop.index0 %}{% endif %}{% endfor %}
{%- set system = messages[0].content if messages[0].role == 'system' else '' %}
{{- opening('system') }}
{%- if tools %}
  {{- '# Tools\n\n<tools>\n' + tools | map(attribute='function') | map('tojson') | join('\n') + '\n</tools>' }}
  {{- '\n\n' if system }}
{%- endif %}
{{- system }}<｜reasoning_mode:opensource｜>reasoning_effort:{{ 'high' if thinks else 'no_think' }}{{ end }}
{%- for m in messages %}
  {%- if m.role == 'tool' %}
    {{- opening('tool') if loop.first or loop.previtem.role != 'tool' }}{{ wrapped('tool_response', m.content) }}
    {{- end if loop.last or loop.nextitem.role != 'tool' }}
  {%- elif m.role == 'assistant' %}
    {%- set keeps = thinks and (tools or loop.index0 > last.question) %}
    {{- opening(m.role) }}{{ wrapped('think', m.reasoning_content if keeps) }}{{ m.content }}
    {%- for call in m.tool_calls %}
      {{- tag('tool_calls') if loop.first }}{{ tag('tool_call') }}{{ call.function.name }}
      {%- for key, value in call.function.arguments | items %}
        {{- wrapped('arg_key', key) }}{{ wrapped('arg_value', value if value is string else value | tojson) }}
      {%- endfor %}
      {{- tag('/tool_call') }}{{ tag('/tool_calls') if loop.last }}
    {%- endfor %}
    {{- end }}
  {%- elif m.role == 'user' or not loop.first %}
    {{- opening(m.role) }}{{ m.content }}{{ end }}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ opening('assistant') }}{{ tag('think') }}{{ tag('/think') if not thinks }}{% endif %})";

}  // namespace spillway
