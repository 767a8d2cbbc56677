// The values of a template, which behave as Python's do, and the budget that a rendering runs under.
//
// Each byte of a string has a mark, which says where it came from and follows it through every operation.
// That is how a prompt tells the template's own markers from the same characters in a message.
#pragma once

#include <cstdint>
#include <ctime>
#include <memory_resource>
#include <span>
#include <string_view>

#include "base/status.h"

namespace spillway::jinja {

// The template's own text has the mark 0. Callers may use any other for theirs.
using Mark = uint8_t;
constexpr Mark kOwnText = 0, kForeignText = 1;

// Of values inside values, and of expressions, blocks and macro calls inside one another.
constexpr int kMaxDepth = 600;

struct Limits {
    int64_t steps;  // about one for each expression evaluated, and for each few bytes or items passed over
    int64_t bytes;  // of all values, the output included
};

// One rendering. It owns every value, and nothing is freed before it is. After the first failure all
// functions return harmless values, so a caller checks once.
struct Context {
    Limits left;
    time_t now = 0;  // for strftime_now
    Status status = {};
    int line = 0, depth = 0;
    std::pmr::monotonic_buffer_resource memory = std::pmr::monotonic_buffer_resource(1 << 14);
};

enum class Kind : uint8_t {
    undefined,
    none,
    boolean,
    integer,
    real,
    string,
    list,
    tuple,
    generator,  // a list that is true even when empty, as the results of `select` and `map` are
    range,
    dict,
    name_space,
    loop,
    macro,
    function,
};

struct Value;
struct Arguments;
// A filter, a test, a method or a function. `self` is undefined for the last.
using Builtin = Value (*)(Context& c, const Value& self, const Arguments& arguments);

// Room that a string or a list can grow into, so that adding to it in a loop takes linear time. Values never
// change: each knows its own length, and only the one that ends at `used_bytes` may grow in place.
struct Block {
    char* begin;
    size_t used_bytes, capacity_bytes;  // a string's marks follow, at a distance of the capacity
};

struct Value {
    Kind kind = Kind::undefined;
    Mark mark = kOwnText;     // of all bytes of a string that has no block
    bool is_escaped = false;  // a string that `safe` or `escape` made
    uint32_t size = 0;        // bytes, items or a dict's entries; a macro's node; a loop's position
    union {
        int64_t integer = 0;  // also a boolean, a range's start, and the scope that a macro was defined in
        double real;
        const char* bytes;   // also the name of what is undefined
        const Value* items;  // a dict's are key, value, key, value; a loop has one, its sequence
        Value* dict;         // a namespace's, which is the one thing that can be changed
        Builtin function;
    };
    union {
        Block* block = nullptr;
        int64_t step;           // of a range
        const Value* receiver;  // of a method
        uint64_t digits;  // of a real of size 1: a whole number from JSON that is too large for `integer`
    };
};

struct Arguments {
    std::span<const Value> positional = {};
    std::span<const Value> named = {};  // name, value, name, value
};

// Records the first failure, and returns undefined.
[[gnu::format(printf, 2, 3)]] Value raise(Context& c, const char* format, ...);
// Fails with "cannot <verb> <the value's type>".
Value refuse(Context& c, const char* verb, const Value& value);

inline bool is_running(const Context& c) { return c.status.ok(); }

// Charges steps to the budget. Comparing, appending and evaluating call this themselves, so a loop over those
// only has to check is_running.
inline void spend(Context& c, int64_t steps) {
    c.left.steps -= steps;
    if (c.left.steps < 0) raise(c, "it takes too many steps");
}

struct Nested {  // one level of recursion, for as long as it lives
    Context& c;

    explicit Nested(Context& context) : c(context) {
        c.depth++;
        if (c.depth > kMaxDepth) raise(c, "it is nested over %d deep", kMaxDepth);
    }
    Nested(const Nested&) = delete;
    ~Nested() { c.depth--; }
};

constexpr Value kNone = {.kind = Kind::none};
inline Value boolean_value(bool truth) { return {.kind = Kind::boolean, .integer = truth}; }
inline Value integer_value(int64_t n) { return {.kind = Kind::integer, .integer = n}; }
inline Value real_value(double x) { return {.kind = Kind::real, .real = x}; }

inline bool is_defined(const Value& v) { return v.kind != Kind::undefined; }
inline bool is_given(const Value& v) { return v.kind > Kind::none; }
inline bool is_whole(const Value& v) { return v.kind == Kind::boolean || v.kind == Kind::integer; }
inline bool is_number(const Value& v) { return is_whole(v) || v.kind == Kind::real; }
inline bool is_string(const Value& v) { return v.kind == Kind::string; }
inline bool is_list(const Value& v) { return v.kind >= Kind::list && v.kind <= Kind::range; }
inline double as_real(const Value& v) { return v.kind == Kind::real ? v.real : double(v.integer); }
bool is_true(const Value& v);

// ---- Strings

// Borrows the text, which must outlive the rendering.
inline Value string_value(std::string_view text, Mark mark = kOwnText) {
    return {.kind = Kind::string, .mark = mark, .size = uint32_t(text.size()), .bytes = text.data()};
}
Value copy_string(Context& c, std::string_view text, Mark mark);
inline std::string_view view(const Value& string) { return {string.bytes, string.size}; }
// Empty if all bytes have the value's own mark.
std::span<const Mark> marks(const Value& string);
Mark mark_at(const Value& string, size_t offset);
// The bytes that `part` covers in view(string), with their marks.
Value substring(const Value& string, std::string_view part);
void append(Context& c, Value* string, const Value& more);
// Copies text that has been worked out, such as digits.
void append(Context& c, Value* string, std::string_view more, Mark mark);

// ---- Lists and dicts

constexpr Value kEmptyList = {.kind = Kind::list}, kEmptyDict = {.kind = Kind::dict};
// The kind is a list, a tuple or a generator.
Value copy_list(Context& c, std::span<const Value> items, Kind kind = Kind::list);
void push(Context& c, Value* list, const Value& item);
// What a loop would pass over, as a value for which is_list holds.
Value iterate(Context& c, const Value& v);
Value item_at(const Value& list, int64_t index);

// `entries` are key, value, key, value, and no key comes twice.
Value copy_dict(Context& c, std::span<const Value> entries);
inline std::span<const Value> entries(const Value& dict) { return {dict.items, 2 * size_t(dict.size)}; }
// Null if there is no such key.
const Value* find_entry(Context& c, std::span<const Value> entries, const Value& key);
// For a dict that nothing else has seen yet, or that of a namespace.
void set_entry(Context& c, Value* dict, const Value& key, const Value& value);
// (key, value) tuples.
Value dict_items(Context& c, const Value& dict);

bool equal(Context& c, const Value& a, const Value& b);
bool less(Context& c, const Value& a, const Value& b);

// The argument at this position or of this name; `fallback` if there is neither.
Value argument(const Arguments& arguments, size_t position, std::string_view name,
               const Value& fallback = {});
// The same, and fails unless it is of that type. None counts as absent.
int64_t integer_argument(Context& c, const Arguments& arguments, size_t position, std::string_view name,
                         int64_t fallback);
Value string_argument(Context& c, const Arguments& arguments, size_t position, std::string_view name);

}  // namespace spillway::jinja
