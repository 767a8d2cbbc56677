// The filters of lists and dicts.
#include <algorithm>
#include <charconv>
#include <vector>

#include "jinja/builtins.h"
#include "jinja/operators.h"
#include "jinja/print.h"
#include "jinja/strings.h"

namespace spillway::jinja {

constexpr Value kEmptyGenerator = {.kind = Kind::generator};

static Value length(Context& c, const Value& v, const Arguments&) {
    if (is_string(v)) return integer_value(count_characters(c, view(v)));
    if (!is_defined(v)) return integer_value(0);
    const bool has_length = (is_list(v) && v.kind != Kind::generator) || v.kind == Kind::dict;
    return has_length ? integer_value(v.size) : refuse(c, "take the length of", v);
}

static Value list(Context& c, const Value& v, const Arguments&) {
    Value items = get_slice(c, iterate(c, v), kNone, kNone, kNone);
    items.kind = Kind::list;
    return is_running(c) ? items : kEmptyList;
}

template <int64_t kIndex>
static Value end_item(Context& c, const Value& v, const Arguments&) {
    return get_item(c, is_string(v) ? v : iterate(c, v), integer_value(kIndex));
}

static Value reverse(Context& c, const Value& v, const Arguments&) { return reversed(c, v); }

static Value items_filter(Context& c, const Value& v, const Arguments&) {
    if (v.kind != Kind::dict) return is_defined(v) ? refuse(c, "take the items of", v) : kEmptyGenerator;
    Value pairs = dict_items(c, v);
    pairs.kind = Kind::generator;
    return pairs;
}

// What `path` names in an item: "function.name", "content.0" or an index. The item itself if there is no
// path.
static Value follow(Context& c, Value item, const Value& path) {
    if (!is_string(path)) return is_given(path) ? get_item(c, item, path) : item;
    for (std::string_view rest = view(path); is_running(c);) {
        const std::string_view name = rest.substr(0, find_text(c, rest, "."));
        int64_t index = 0;
        const char* end = name.data() + name.size();
        const bool is_index = !name.empty() && std::from_chars(name.data(), end, index).ptr == end;
        item = get_item(c, item, is_index ? integer_value(index) : substring(path, name));
        if (name.size() == rest.size()) break;
        rest.remove_prefix(name.size() + 1);
    }
    return item;
}

static Value pluck(Context& c, const Value& v, const Value& path, const Value& fallback = kNone) {
    const Value items = iterate(c, v);
    Value found = kEmptyGenerator;
    for (uint32_t i = 0; i < items.size && is_running(c); i++) {
        const Value value = follow(c, item_at(items, i), path);
        push(c, &found, !is_defined(value) && is_given(fallback) ? fallback : value);
    }
    return found;
}

static Value join_filter(Context& c, const Value& v, const Arguments& a) {
    return join(c, pluck(c, v, argument(a, 1, "attribute")), to_string(c, argument(a, 0, "d")));
}

static Value sum(Context& c, const Value& v, const Arguments& a) {
    const Value terms = pluck(c, v, argument(a, 0, "attribute"));
    Value total = argument(a, 1, "start", integer_value(0));
    for (uint32_t i = 0; i < terms.size; i++) total = operate(c, Operator::add, total, terms.items[i]);
    return total;
}

// The filter or test that the argument at `position` names. Moves *a past it.
static Builtin take_builtin(Context& c, Builtin (*find)(std::string_view), size_t position, Arguments* a) {
    const std::string_view name = view(string_argument(c, *a, position, ""));
    const Builtin builtin = find(name);
    if (!builtin) raise(c, "%.*s is not supported", int(name.size()), name.data());
    a->positional = a->positional.subspan(std::min(position + 1, a->positional.size()));
    return builtin;
}

static Value map(Context& c, const Value& v, const Arguments& a) {
    if (!is_true(v)) return kEmptyGenerator;
    if (a.positional.empty()) return pluck(c, v, argument(a, 0, "attribute"), argument(a, 0, "default"));
    const Nested nested(c);
    Arguments rest = a;
    const Builtin filter = take_builtin(c, find_filter, 0, &rest);
    const Value items = iterate(c, v);
    Value mapped = kEmptyGenerator;
    spend(c, items.size * (1 + std::ssize(a.named)));
    for (uint32_t i = 0; i < items.size && is_running(c); i++)
        push(c, &mapped, filter(c, item_at(items, i), rest));
    return mapped;
}

template <bool kByAttribute, bool kWanted>
static Value select(Context& c, const Value& v, const Arguments& a) {
    if (!is_true(v)) return kEmptyGenerator;
    const Value path = kByAttribute ? argument(a, 0, "") : kNone, items = iterate(c, v);
    const size_t position = kByAttribute ? 1 : 0;
    Arguments rest = a;
    const Builtin test =
        a.positional.size() > position ? take_builtin(c, find_test, position, &rest) : nullptr;
    Value kept = kEmptyGenerator;
    spend(c, items.size * (1 + std::ssize(a.named)));
    for (uint32_t i = 0; i < items.size && is_running(c); i++) {
        const Value subject = follow(c, item_at(items, i), path);
        if (is_true(test ? test(c, subject, rest) : subject) == kWanted) push(c, &kept, item_at(items, i));
    }
    return kept;
}

// ---- Ordering

namespace {

struct Keyed {
    Value key, item;
};

}  // namespace

static std::vector<Keyed> with_keys(Context& c, const Value& v, const Value& path,
                                    const Value& case_sensitive) {
    const Value items = iterate(c, v), keys = pluck(c, items, path);
    std::vector<Keyed> keyed;
    for (uint32_t i = 0; i < keys.size && is_running(c); i++) {
        const Value& key = keys.items[i];
        const bool folds = is_string(key) && !is_true(case_sensitive);
        keyed.push_back({folds ? change_case(c, key, Casing::lower) : key, item_at(items, i)});
    }
    return keyed;
}

static Value sorted(Context& c, std::vector<Keyed> keyed, const Value& descends) {
    std::ranges::stable_sort(keyed, [&](const Keyed& a, const Keyed& b) {
        return !equal(c, a.key, b.key) && (is_true(descends) ? less(c, b.key, a.key) : less(c, a.key, b.key));
    });
    Value items = kEmptyList;
    for (const Keyed& entry : keyed) push(c, &items, entry.item);
    return items;
}

static Value sort(Context& c, const Value& v, const Arguments& a) {
    return sorted(c, with_keys(c, v, argument(a, 2, "attribute"), argument(a, 1, "case_sensitive")),
                  argument(a, 0, "reverse"));
}

static Value dictsort(Context& c, const Value& v, const Arguments& a) {
    if (v.kind != Kind::dict) return refuse(c, "sort the items of", v);
    const Value position = integer_value(equal(c, argument(a, 1, "by"), string_value("value")) ? 1 : 0);
    return sorted(c, with_keys(c, dict_items(c, v), position, argument(a, 0, "case_sensitive")),
                  argument(a, 2, "reverse"));
}

template <bool kLargest>
static Value extreme(Context& c, const Value& v, const Arguments& a) {
    const std::vector<Keyed> keyed =
        with_keys(c, v, argument(a, 1, "attribute"), argument(a, 0, "case_sensitive"));
    const auto best = std::ranges::min_element(keyed, [&](const Keyed& x, const Keyed& y) {
        return kLargest ? less(c, y.key, x.key) : less(c, x.key, y.key);
    });
    return keyed.empty() ? Value{} : best->item;
}

static Value unique(Context& c, const Value& v, const Arguments& a) {
    Value seen = kEmptyDict, kept = kEmptyGenerator;
    for (const Keyed& entry :
         with_keys(c, v, argument(a, 1, "attribute"), argument(a, 0, "case_sensitive"))) {
        set_entry(c, &seen, entry.key, kNone);
        if (seen.size > kept.size) push(c, &kept, entry.item);
    }
    return kept;
}

constexpr NamedBuiltin kSequenceFilters[] = {
    {"count", length},
    {"dictsort", dictsort},
    {"first", end_item<0>},
    {"items", items_filter},
    {"join", join_filter},
    {"last", end_item<-1>},
    {"length", length},
    {"list", list},
    {"map", map},
    {"max", extreme<true>},
    {"min", extreme<false>},
    {"reject", select<false, false>},
    {"rejectattr", select<true, false>},
    {"reverse", reverse},
    {"select", select<false, true>},
    {"selectattr", select<true, true>},
    {"sort", sort},
    {"sum", sum},
    {"unique", unique},
};

Builtin find_sequence_filter(std::string_view name) { return find_builtin(kSequenceFilters, name); }

}  // namespace spillway::jinja
