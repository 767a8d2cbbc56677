// What may follow `is`.
#include "jinja/builtins.h"
#include "jinja/operators.h"
#include "jinja/print.h"

namespace spillway::jinja {

template <Kind... kKinds>
static Value is_one_of(Context&, const Value& v, const Arguments&) {
    return boolean_value(((v.kind == kKinds) || ...));
}

static Value defined(Context&, const Value& v, const Arguments&) { return boolean_value(is_defined(v)); }

template <bool kTruth>
static Value is_boolean(Context&, const Value& v, const Arguments&) {
    return boolean_value(v.kind == Kind::boolean && is_true(v) == kTruth);
}

// An undefined value passes for an empty sequence.
static Value iterable(Context&, const Value& v, const Arguments&) {
    return boolean_value(!is_defined(v) || is_string(v) || is_list(v) || v.kind == Kind::dict);
}

static Value sequence(Context& c, const Value& v, const Arguments& a) {
    return v.kind == Kind::generator ? boolean_value(false) : iterable(c, v, a);
}

template <Operator kOperator>
static Value compares(Context& c, const Value& v, const Arguments& a) {
    return operate(c, kOperator, v, argument(a, 0, ""));
}

static Value same_as(Context& c, const Value& v, const Arguments& a) {
    const Value other = argument(a, 0, "other");
    return boolean_value(v.kind == other.kind && (v.kind <= Kind::string || v.integer == other.integer) &&
                         equal(c, v, other));
}

static Value leaves(Context& c, const Value& v, const Value& divisor, int64_t rest) {
    return operate(c, Operator::equal, operate(c, Operator::modulo, v, divisor), integer_value(rest));
}

static Value divisible(Context& c, const Value& v, const Arguments& a) {
    return leaves(c, v, argument(a, 0, "num"), 0);
}
static Value even(Context& c, const Value& v, const Arguments&) { return leaves(c, v, integer_value(2), 0); }
static Value odd(Context& c, const Value& v, const Arguments&) { return leaves(c, v, integer_value(2), 1); }

template <bool kUpper>
static Value has_case(Context& c, const Value& v, const Arguments& a) {
    return find_string_method(kUpper ? "isupper" : "islower")(c, to_string(c, v), a);
}

constexpr NamedBuiltin kTests[] = {
    {"defined", defined},
    {"undefined", is_one_of<Kind::undefined>},
    {"none", is_one_of<Kind::none>},
    {"boolean", is_one_of<Kind::boolean>},
    {"integer", is_one_of<Kind::integer>},
    {"float", is_one_of<Kind::real>},
    {"number", is_one_of<Kind::boolean, Kind::integer, Kind::real>},
    {"string", is_one_of<Kind::string>},
    {"mapping", is_one_of<Kind::dict>},
    {"callable", is_one_of<Kind::undefined, Kind::macro, Kind::function>},
    {"true", is_boolean<true>},
    {"false", is_boolean<false>},
    {"iterable", iterable},
    {"sequence", sequence},
    {"equalto", compares<Operator::equal>},
    {"eq", compares<Operator::equal>},
    {"==", compares<Operator::equal>},
    {"ne", compares<Operator::unequal>},
    {"!=", compares<Operator::unequal>},
    {"lessthan", compares<Operator::less>},
    {"lt", compares<Operator::less>},
    {"<", compares<Operator::less>},
    {"le", compares<Operator::at_most>},
    {"<=", compares<Operator::at_most>},
    {"greaterthan", compares<Operator::greater>},
    {"gt", compares<Operator::greater>},
    {">", compares<Operator::greater>},
    {"ge", compares<Operator::at_least>},
    {">=", compares<Operator::at_least>},
    {"in", compares<Operator::contained>},
    {"sameas", same_as},
    {"divisibleby", divisible},
    {"even", even},
    {"odd", odd},
    {"lower", has_case<false>},
    {"upper", has_case<true>},
};

Builtin find_test(std::string_view name) { return find_builtin(kTests, name); }

}  // namespace spillway::jinja
