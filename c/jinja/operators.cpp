#include "jinja/operators.h"

#include <algorithm>
#include <cmath>

#include "jinja/builtins.h"
#include "jinja/print.h"
#include "jinja/strings.h"

namespace spillway::jinja {

static Value real_arithmetic(Context& c, Operator operation, double a, double b) {
    switch (operation) {
        case Operator::add: return real_value(a + b);
        case Operator::subtract: return real_value(a - b);
        case Operator::multiply: return real_value(a * b);
        case Operator::power: return real_value(std::pow(a, b));
        default: break;
    }
    if (b == 0) return raise(c, "division by zero");
    if (operation == Operator::divide) return real_value(a / b);
    double rest = std::fmod(a, b);
    if (rest != 0 && (rest < 0) != (b < 0)) rest += b;
    return real_value(operation == Operator::modulo ? rest : std::round((a - rest) / b));
}

// Python's integers have no bounds. These fail where they would pass 64 bits.
static Value integer_arithmetic(Context& c, Operator operation, int64_t a, int64_t b) {
    __int128 result = a;
    if (operation == Operator::add) result += b;
    if (operation == Operator::subtract) result -= b;
    if (operation == Operator::multiply) result *= b;
    if (operation == Operator::power) {
        result = 1;
        spend(c, std::min<int64_t>(b, INT32_MAX));
        for (int64_t i = 0; i < b && result == int64_t(result) && is_running(c); i++) result *= a;
    }
    if (operation == Operator::floor_divide || operation == Operator::modulo) {
        if (b == 0) return raise(c, "division by zero");
        const __int128 quotient = result / b - (result % b != 0 && (a < 0) != (b < 0) ? 1 : 0);
        result = operation == Operator::modulo ? a - quotient * b : quotient;
    }
    return result == int64_t(result) ? integer_value(int64_t(result)) : raise(c, "an integer is too large");
}

static bool is_joinable(const Value& v) {
    return is_string(v) || v.kind == Kind::list || v.kind == Kind::tuple;
}

// Both are of one kind. An escaped string has the other one escaped too.
static Value joined(Context& c, const Value& a, const Value& b) {
    Value sum = a;
    if (!is_string(a)) {
        for (uint32_t i = 0; i < b.size && is_running(c); i++) push(c, &sum, b.items[i]);
        return sum;
    }
    const bool is_escaped = a.is_escaped || b.is_escaped;
    if (is_escaped) sum = escape_html(c, a);
    append(c, &sum, is_escaped ? escape_html(c, b) : b);
    sum.is_escaped = is_escaped;
    return sum;
}

static Value repeated(Context& c, const Value& sequence, int64_t count) {
    Value all = is_string(sequence) ? string_value("") : Value{.kind = sequence.kind};
    for (int64_t i = 0; i < count && sequence.size > 0 && is_running(c); i++) all = joined(c, all, sequence);
    return all;
}

static Value arithmetic(Context& c, Operator operation, const Value& a, const Value& b) {
    const bool is_fraction = operation == Operator::divide || (operation == Operator::power && b.integer < 0);
    if (is_whole(a) && is_whole(b) && !is_fraction)
        return integer_arithmetic(c, operation, a.integer, b.integer);
    if (is_number(a) && is_number(b)) return real_arithmetic(c, operation, as_real(a), as_real(b));
    if (operation == Operator::add && is_joinable(a) && a.kind == b.kind) return joined(c, a, b);
    if (operation == Operator::multiply && is_joinable(a) && is_whole(b)) return repeated(c, a, b.integer);
    if (operation == Operator::multiply && is_joinable(b) && is_whole(a)) return repeated(c, b, a.integer);
    if (operation == Operator::modulo && is_string(a))
        return percent_format(c, a, b.kind == Kind::tuple ? std::span(b.items, b.size) : std::span(&b, 1));
    return refuse(c, "combine that with", is_given(a) ? b : a);
}

static bool contains(Context& c, const Value& whole, const Value& part) {
    if (whole.kind == Kind::dict) return find_entry(c, entries(whole), part) != nullptr;
    if (is_string(whole)) {
        if (!is_string(part)) refuse(c, "search a string for", part);
        return is_string(part) && find_text(c, view(whole), view(part)) != std::string_view::npos;
    }
    const Value items = iterate(c, whole);
    for (uint32_t i = 0; i < items.size && is_running(c); i++)
        if (equal(c, item_at(items, i), part)) return true;
    return false;
}

Value operate(Context& c, Operator operation, const Value& a, const Value& b) {
    switch (operation) {
        case Operator::equal: return boolean_value(equal(c, a, b));
        case Operator::unequal: return boolean_value(!equal(c, a, b));
        case Operator::less: return boolean_value(less(c, a, b));
        case Operator::at_most: return boolean_value(less(c, a, b) || equal(c, a, b));
        case Operator::greater: return boolean_value(less(c, b, a));
        case Operator::at_least: return boolean_value(less(c, b, a) || equal(c, a, b));
        case Operator::contained: return boolean_value(contains(c, b, a));
        case Operator::concatenate: {
            Value text = to_string(c, a);
            append(c, &text, to_string(c, b));
            text.is_escaped = false;
            return text;
        }
        default: return arithmetic(c, operation, a, b);
    }
}

// ---- Subscripts

static Value missing(const Value& key) {
    return is_string(key) ? Value{.kind = Kind::undefined, .size = key.size, .bytes = key.bytes} : Value{};
}

static Value loop_attribute(const Value& loop, const Value& key) {
    const Value& items = *loop.items;
    const int64_t at = loop.size, count = items.size;
    const std::string_view name = view(key);
    if (name == "index0") return integer_value(at);
    if (name == "first") return boolean_value(at == 0);
    if (name == "last") return boolean_value(at + 1 == count);
    if (name == "index") return integer_value(at + 1);
    if (name == "revindex") return integer_value(count - at);
    if (name == "revindex0") return integer_value(count - at - 1);
    if (name == "length") return integer_value(count);
    if (name == "previtem" && at > 0) return item_at(items, at - 1);
    if (name == "nextitem" && at + 1 < count) return item_at(items, at + 1);
    if (name == "depth" || name == "depth0") return integer_value(name == "depth" ? 1 : 0);
    return missing(key);
}

static Value get_entry(Context& c, const Value& object, const Value& key) {
    if (!is_defined(object)) return refuse(c, "look into", object);
    if (object.kind == Kind::loop && is_string(key)) return loop_attribute(object, key);
    if (object.kind != Kind::dict && object.kind != Kind::name_space) return missing(key);
    const Value* found = find_entry(c, entries(object.kind == Kind::dict ? object : *object.dict), key);
    return found ? *found : missing(key);
}

static Value bind_method(Context& c, Builtin method, const Value& object) {
    return {.kind = Kind::function, .function = method, .receiver = copy_list(c, {&object, 1}).items};
}

Value get_attribute(Context& c, const Value& object, const Value& name) {
    const Builtin method = find_method(object.kind, view(name));
    return method ? bind_method(c, method, object) : get_entry(c, object, name);
}

Value get_item(Context& c, const Value& object, const Value& key) {
    if (is_whole(key) && is_string(object)) {
        const int64_t next = key.integer == INT64_MAX ? key.integer : key.integer + 1;
        const Value character = get_slice(c, object, key, next == 0 ? kNone : integer_value(next), kNone);
        return character.size > 0 ? character : Value{};
    }
    if (is_whole(key) && is_list(object)) {
        const int64_t index = key.integer < 0 ? key.integer + object.size : key.integer;
        return index >= 0 && index < object.size ? item_at(object, index) : Value{};
    }
    const Value entry = get_entry(c, object, key);
    const Builtin method =
        !is_defined(entry) && is_string(key) ? find_method(object.kind, view(key)) : nullptr;
    return method ? bind_method(c, method, object) : entry;
}

static int64_t slice_bound(const Value& bound, int64_t count, int64_t step, bool is_start) {
    const int64_t low = step > 0 ? 0 : -1, high = count + low;
    if (!is_given(bound)) return is_start == (step > 0) ? low : high;
    return std::clamp(bound.integer < 0 ? bound.integer + count : bound.integer, low, high);
}

Value get_slice(Context& c, const Value& object, const Value& start, const Value& stop, const Value& step) {
    for (const Value& bound : {start, stop, step})
        if (bound.kind != Kind::none && !is_whole(bound)) return refuse(c, "slice at", bound);
    if (!is_string(object) && !is_list(object)) return refuse(c, "slice", object);
    const int64_t stride = is_given(step) ? std::clamp<int64_t>(step.integer, INT32_MIN, INT32_MAX) : 1;
    if (stride == 0) return raise(c, "a slice's step is 0");
    if (is_string(object) && stride == 1)
        return slice_string(c, object, is_given(start) ? start.integer : 0,
                            is_given(stop) ? stop.integer : INT64_MAX);

    const Value items = iterate(c, object);
    const int64_t first = slice_bound(start, items.size, stride, true),
                  end = slice_bound(stop, items.size, stride, false);
    Value part = {.kind = items.kind == Kind::tuple ? Kind::tuple : Kind::list};
    if (stride == 1 && items.kind != Kind::range) {
        part.items = items.items + first;
        part.size = uint32_t(std::max<int64_t>(end - first, 0));
        return part;
    }
    for (int64_t i = first; (stride > 0 ? i < end : i > end) && is_running(c); i += stride)
        push(c, &part, item_at(items, i));
    return is_string(object) ? join(c, part, string_value("")) : part;
}

Value reversed(Context& c, const Value& sequence) {
    return get_slice(c, is_string(sequence) ? sequence : iterate(c, sequence), kNone, kNone,
                     integer_value(-1));
}

}  // namespace spillway::jinja
