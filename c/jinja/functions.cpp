// The global functions, and the methods of everything but strings. As in transformers' sandbox, none
// changes a list or a dict.
#include <clocale>

#include "jinja/builtins.h"
#include "jinja/print.h"

namespace spillway::jinja {

static Value range(Context& c, const Value&, const Arguments& a) {
    constexpr int64_t kMaxItems = 100'000;  // the sandbox's
    const bool has_start = a.positional.size() > 1;
    const int64_t start = has_start ? integer_argument(c, a, 0, "", 0) : 0,
                  stop = integer_argument(c, a, has_start ? 1 : 0, "", 0),
                  step = integer_argument(c, a, 2, "", 1);
    for (const int64_t n : {start, stop, step})
        if (n != int32_t(n) || step == 0)
            return raise(c, "a range has a step of 0, or a number that is too large");
    const int64_t count = (stop - start + step + (step > 0 ? -1 : 1)) / step;
    if (count > kMaxItems) return raise(c, "a range has over %ld items", kMaxItems);
    return {
        .kind = Kind::range, .size = uint32_t(std::max<int64_t>(count, 0)), .integer = start, .step = step};
}

static Value dict(Context& c, const Value&, const Arguments& a) {
    const Value first = argument(a, 0, "");
    const Value pairs = first.kind == Kind::dict ? dict_items(c, first) : iterate(c, first);
    Value made = kEmptyDict;
    for (uint32_t i = 0; i < pairs.size && is_running(c); i++) {
        const Value pair = iterate(c, item_at(pairs, i));
        if (pair.size != 2) return raise(c, "a dict is made of pairs");
        set_entry(c, &made, item_at(pair, 0), item_at(pair, 1));
    }
    for (size_t i = 0; i < a.named.size(); i += 2) set_entry(c, &made, a.named[i], a.named[i + 1]);
    return made;
}

static Value name_space(Context& c, const Value& self, const Arguments& a) {
    const Value attributes = dict(c, self, a), holder = copy_list(c, {&attributes, 1});
    return is_running(c) ? Value{.kind = Kind::name_space, .dict = const_cast<Value*>(holder.items)}
                         : Value{};
}

static Value raise_exception(Context& c, const Value&, const Arguments& a) {
    const Value message = to_string(c, argument(a, 0, "message"));
    return raise(c, "%.*s", int(message.size), message.bytes);
}

// In English, whatever the user's locale.
static Value strftime_now(Context& c, const Value&, const Arguments& a) {
    const Value layout = string_argument(c, a, 0, "format");
    spend(c, 100 + layout.size);
    tm local = {};
    localtime_r(&c.now, &local);
    const locale_t english = newlocale(LC_ALL_MASK, "C", nullptr);
    char date[256];
    const size_t bytes = strftime_l(date, sizeof date, std::string(view(layout)).c_str(), &local, english);
    freelocale(english);
    return copy_string(c, {date, bytes}, kForeignText);
}

constexpr NamedBuiltin kFunctions[] = {{"range", range},
                                       {"dict", dict},
                                       {"namespace", name_space},
                                       {"raise_exception", raise_exception},
                                       {"strftime_now", strftime_now}};

Builtin find_function(std::string_view name) { return find_builtin(kFunctions, name); }

// ---- Methods

static Value get(Context& c, const Value& self, const Arguments& a) {
    const Value* found = find_entry(c, entries(self), argument(a, 0, ""));
    return found ? *found : argument(a, 1, "", kNone);
}

static Value items(Context& c, const Value& self, const Arguments&) { return dict_items(c, self); }
static Value keys(Context& c, const Value& self, const Arguments&) { return iterate(c, self); }
static Value copy(Context&, const Value& self, const Arguments&) { return self; }

static Value values(Context& c, const Value& self, const Arguments&) {
    Value list = kEmptyList;
    for (size_t i = 0; i < self.size && is_running(c); i++) push(c, &list, self.items[2 * i + 1]);
    return list;
}

static Value index(Context& c, const Value& self, const Arguments& a) {
    const Value wanted = argument(a, 0, "");
    for (uint32_t i = 0; i < self.size && is_running(c); i++)
        if (equal(c, item_at(self, i), wanted)) return integer_value(i);
    return raise(c, "the item is not in the list");
}

static Value count(Context& c, const Value& self, const Arguments& a) {
    const Value wanted = argument(a, 0, "");
    int64_t found = 0;
    for (uint32_t i = 0; i < self.size && is_running(c); i++) found += equal(c, item_at(self, i), wanted);
    return integer_value(found);
}

static Value cycle(Context& c, const Value& loop, const Arguments& a) {
    return a.positional.empty() ? raise(c, "cycle has no items")
                                : a.positional[loop.size % a.positional.size()];
}

constexpr NamedBuiltin kDictMethods[] = {
    {"get", get}, {"items", items}, {"keys", keys}, {"values", values}, {"copy", copy}};
constexpr NamedBuiltin kListMethods[] = {{"index", index}, {"count", count}, {"copy", copy}};

Builtin find_method(Kind kind, std::string_view name) {
    if (kind == Kind::dict) return find_builtin(kDictMethods, name);
    if (kind == Kind::string) return find_string_method(name);
    if (kind == Kind::list || kind == Kind::tuple) return find_builtin(kListMethods, name);
    return kind == Kind::loop && name == "cycle" ? cycle : nullptr;
}

}  // namespace spillway::jinja
