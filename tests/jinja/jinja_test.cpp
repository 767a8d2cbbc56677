#include <nlohmann/json.hpp>

#include "jinja/from_json.h"
#include "jinja/template.h"
#include "support.h"

namespace spillway::jinja {

constexpr Limits kLimits = {.steps = 1'000'000, .bytes = 4'000'000};

// In *own, each byte that is not the template's own is a dot.
static Status run(const std::string& source, const Json& variables, std::string* output,
                  std::string* own = nullptr) {
    Template t;
    TRY(parse(source, &t));
    Context c = {.left = kLimits, .now = 1'000'000'000};
    const Value text = render(c, t, from_json(c, variables));
    *output = view(text);
    for (size_t i = 0; own && i < text.size; i++) *own += mark_at(text, i) == kOwnText ? text.bytes[i] : '.';
    return c.status;
}

static std::string repeat(std::string_view text, int count) {
    std::string all;
    for (int i = 0; i < count; i++) all += text;
    return all;
}

// tools/templates/cases.py writes the outputs.
TEST_CASE("templates give what Python's jinja2 gives, and fail where it fails") {
    Json file;
    REQUIRE_OK(read_json("tests/jinja/cases.json", &file));
    REQUIRE(file["cases"].size() > 80);
    for (const Json& entry : file["cases"]) {
        const std::string source = entry[0];
        std::string output;
        const Status status = run(source, file["variables"], &output);
        INFO(source, ": ", status.message);
        CHECK(status.ok() == entry[1].is_string());
        if (entry[1].is_string()) CHECK(output == entry[1].get<std::string>());
    }
}

TEST_CASE("foreign text stays foreign through every operation, and the template's own stays its own") {
    const Json variables = {{"x", "<Xx> xX"}, {"d", {{"xX", {"xx"}}}}};
    for (const char* expression : {"x",
                                   "x ~ x",
                                   "x * 2",
                                   "x[1:]",
                                   "x[::-1]",
                                   "x[1]",
                                   "x | trim",
                                   "x | upper",
                                   "x | lower",
                                   "x | title",
                                   "x | capitalize",
                                   "x | reverse",
                                   "x | list",
                                   "x | last",
                                   "x | string",
                                   "x | safe",
                                   "x | e",
                                   "x | tojson",
                                   "x | indent(first=true)",
                                   "x | replace(' ', '-')",
                                   "'-' | replace('-', x)",
                                   "x | sort | join",
                                   "x | unique | join",
                                   "x | max",
                                   "x | map('upper') | join",
                                   "x | select | join",
                                   "nope | default(x)",
                                   "'%s' | format(x)",
                                   "'%r' % x",
                                   "'{}'.format(x)",
                                   "x.format()",
                                   "x % ()",
                                   "x.split() | join",
                                   "x.rsplit('>')[0]",
                                   "x.splitlines()[0]",
                                   "x.partition('Xx')[1]",
                                   "x.strip('<')",
                                   "x.removeprefix('<')",
                                   "x.join(['1', '2'])",
                                   "('-' + x)[1:]",
                                   "strftime_now(x)",
                                   "d",
                                   "d | tojson(indent=1)",
                                   "d | first",
                                   "d | dictsort",
                                   "dict(**d) | first",
                                   "namespace(a=x).a",
                                   "same(x)",
                                   "captured"}) {
        const std::string source = strf(
            "{%% macro same(a) %%}{{ a }}{%% endmacro %%}{%% set captured %%}{{ x }}{%% endset %%}"
            "{{ ('A' ~ (%s) ~ 'B') | trim }}",
            expression);
        std::string output, own;
        REQUIRE_OK(run(source, variables, &output, &own));
        INFO(source, " gives ", output, ", of which its own: ", own);
        CHECK(output.find_first_of("xX") != output.npos);
        CHECK(own.find_first_of("xX<>[]{}") == own.npos);
        CHECK((own.starts_with('A') && own.ends_with('B')));
    }
}

TEST_CASE("time, memory and depth are bounded") {
    const std::string nest = "{% set ns = namespace(a=[], t='ab') %}{% for i in range(2000) %}";
    const std::pair<std::string, const char*> cases[] = {
        {"{% for i in range(9999) %}{% for j in range(9999) %}{% endfor %}{% endfor %}", "too many steps"},
        {"{{ 1 ** 999999999999 }}", "too many steps"},
        {"{{ 9 ** 99 }}", "too large"},
        {nest + "{% set ns.t = ns.t + ns.t %}{% endfor %}", "too much memory"},
        {"{{ ('a' * 1000) * 99999999 }}", "too much memory"},
        {nest + "{% set ns.a = [ns.a] %}{% endfor %}{{ ns.a }}", "nested over"},
        {nest + "{% set ns.a = [ns.a] %}{% endfor %}{{ ns.a == ns.a }}", "nested over"},
        {"{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "nested over"},
        {"{{ 1" + repeat("+1", 5000) + " }}", "nested over"},
        {"{{ " + repeat("(", 5000) + " }}", "nested too deep"},
        {repeat("{% if 1 %}", 5000), "nested too deep"},
    };
    std::string output;
    for (const auto& entry : cases) CHECK_FAILS(run(entry.first, Json::object(), &output), entry.second);
}

TEST_CASE("a string or a list that a loop adds to takes linear memory") {
    std::string output;
    REQUIRE_OK(run(
        "{% set ns = namespace(t='', l=[]) %}{% for i in range(10000) %}{% set ns.t = ns.t + 'abc' + 'd' %}"
        "{% set ns.l = ns.l + [i] %}{% endfor %}{{ ns.t | length }} {{ ns.l | length }}",
        Json::object(), &output));
    CHECK(output == "40000 10000");
}

TEST_CASE("a failure names its line and its cause") {
    std::string output;
    CHECK_FAILS(run("a\n{{ user.name }}", Json::object(), &output), "line 2: user is undefined");
    CHECK_FAILS(run("\n\n{{ raise_exception('No ' ~ 1) }}", Json::object(), &output), "line 3: No 1");
    CHECK_FAILS(run("{{ 1 | pprint }}", Json::object(), &output), "the filter pprint is not supported");
    CHECK_FAILS(run("{% for x in y %}\n{% endif %}", Json::object(), &output), "line 2: the tag endif");
}

}  // namespace spillway::jinja
