// Chat templates: a source, and then perhaps the text of a message.
#include "base/unicode.h"
#include "fuzz/target.h"
#include "jinja/template.h"

namespace spillway::fuzz {

static std::vector<std::string> template_seeds(const std::string&) {
    return {
        "{%- for m in messages if m.role != 'tool' %}\n  <{{ m['role'] | upper }}>{{ m.content | trim -}}\n"
        "{{ '' if loop.last else loop.nextitem.role[1:] }}{% else %}none{% endfor %}{# end #}\f é \f",
        "{% macro f(a, b=[1, 2.5]) %}{{ a ~ b | tojson(indent=2) }}{{ caller() if caller }}{% endmacro %}"
        "{% set ns = namespace(t='', n=0) %}{% for k, v in messages[0] | dictsort %}{% set ns.t = ns.t + "
        "f(v) %}"
        "{% if ns.n > 1 %}{% break %}{% endif %}{% endfor %}{% call f(ns.t) %}x{% endcall %}\fa,b",
        "{{ text.split(',', 1) | map('title') | select('ne', 'A') | unique | sort(reverse=true) | join('-') "
        "}}"
        "{{ text[::-1].replace('a', '\\u00e9').rpartition(',') }}{{ '{}%s'.format(7 // 2 ** 1) % (text,) }}"
        "{% filter indent(2) | e %}{{ {'a': range(3) | sum, 1: none} }}{% endfilter %}{% raw %}{{{% endraw "
        "%}\fa,b\nc",
    };
}

static Status run_template(const std::string&, std::string_view input) {
    using namespace jinja;
    Template parsed;
    TRY(parse(take_part(&input), &parsed));
    Context c = {.left = {.steps = 200'000, .bytes = 2'000'000}};
    const Value text = string_value(input.substr(0, valid_utf8_bytes(input)), kForeignText);
    const Value message =
        copy_dict(c, {{string_value("role"), string_value("user"), string_value("content"), text}});
    const Value messages = copy_list(c, {{message, message}});
    const Value output =
        render(c, parsed, copy_dict(c, {{string_value("messages"), messages, string_value("text"), text}}));
    assert(valid_utf8_bytes(c.status.message) == c.status.message.size());
    assert(c.depth == 0);
    TRY(c.status);
    assert(valid_utf8_bytes(view(output)) == output.size);
    return {};
}

const Target kTemplate = {"template", template_seeds, run_template};

}  // namespace spillway::fuzz
