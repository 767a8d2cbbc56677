#include "jinja/value.h"

#include <algorithm>
#include <cstdarg>
#include <cstring>

#include "base/unicode.h"

namespace spillway::jinja {

Value raise(Context& c, const char* format, ...) {
    if (!is_running(c)) return {};
    std::string message(400, '\0');
    va_list values;
    va_start(values, format);
    vsnprintf(message.data(), message.size(), format, values);
    va_end(values);
    message.resize(strlen(message.c_str()));
    c.status = fail("line %d: %s", c.line, take_characters(&message, true).c_str());
    return {};
}

Value refuse(Context& c, const char* verb, const Value& value) {
    constexpr const char* kNames[] = {"an undefined value",
                                      "none",
                                      "a boolean",
                                      "an integer",
                                      "a float",
                                      "a string",
                                      "a list",
                                      "a tuple",
                                      "a generator",
                                      "a range",
                                      "a dict",
                                      "a namespace",
                                      "a loop",
                                      "a macro",
                                      "a function"};
    if (!is_defined(value) && value.size > 0)
        return raise(c, "%.*s is undefined", int(value.size), value.bytes);
    return raise(c, "cannot %s %s", verb, kNames[int(value.kind)]);
}

bool is_true(const Value& v) {
    if (is_number(v)) return as_real(v) != 0;
    if (v.kind >= Kind::string && v.kind <= Kind::dict) return v.size > 0 || v.kind == Kind::generator;
    return is_given(v);
}

// Null after a failure.
static char* allocate(Context& c, size_t bytes) {
    c.left.bytes -= int64_t(bytes);
    if (c.left.bytes < 0 || bytes > INT32_MAX) raise(c, "it takes too much memory");
    spend(c, int64_t(1 + bytes / 64));
    return is_running(c) ? static_cast<char*>(c.memory.allocate(bytes, alignof(Value))) : nullptr;
}

static Block* new_block(Context& c, size_t capacity_bytes, bool with_marks) {
    char* memory = allocate(c, sizeof(Block) + capacity_bytes * (with_marks ? 2 : 1));
    return memory ? new (memory) Block{memory + sizeof(Block), 0, capacity_bytes} : nullptr;
}

static bool can_grow(const Block* block, const void* end, size_t more_bytes) {
    return block && end == block->begin + block->used_bytes &&
           more_bytes <= block->capacity_bytes - block->used_bytes;
}

// ---- Strings

Value copy_string(Context& c, std::string_view text, Mark mark) {
    char* copy = allocate(c, text.size() + 1);
    if (!copy) return string_value("");
    text.copy(copy, text.size());
    return string_value({copy, text.size()}, mark);
}

std::span<const Mark> marks(const Value& string) {
    if (!string.block) return {};
    return {reinterpret_cast<const Mark*>(string.bytes) + string.block->capacity_bytes, string.size};
}

Mark mark_at(const Value& string, size_t offset) {
    return string.block ? marks(string)[offset] : string.mark;
}

Value substring(const Value& string, std::string_view part) {
    Value narrowed = string;
    narrowed.bytes = part.data();
    narrowed.size = uint32_t(part.size());
    return narrowed;
}

static void write_string(Block& block, const Value& string) {
    if (string.size == 0) return;
    char* end = block.begin + block.used_bytes;
    memcpy(end, string.bytes, string.size);
    if (string.block)
        memcpy(end + block.capacity_bytes, marks(string).data(), string.size);
    else
        memset(end + block.capacity_bytes, string.mark, string.size);
    block.used_bytes += string.size;
}

static void append_copy(Context& c, Value* string, const Value& more) {
    spend(c, 1);
    if (more.size == 0 || !is_running(c)) return;
    if (!can_grow(string->block, string->bytes + string->size, more.size)) {
        Block* block = new_block(c, (size_t(string->size) + more.size) * 3 / 2 + 32, true);
        if (!block) return;
        write_string(*block, *string);
        string->bytes = block->begin;
        string->block = block;
    }
    write_string(*string->block, more);
    string->size += more.size;
}

void append(Context& c, Value* string, const Value& more) {
    if (string->size > 0) {
        append_copy(c, string, more);
        return;
    }
    spend(c, 1);
    *string = more;
    string->is_escaped = false;
}

void append(Context& c, Value* string, std::string_view more, Mark mark) {
    append_copy(c, string, string_value(more, mark));
}

// ---- Lists and dicts

Value copy_list(Context& c, std::span<const Value> items, Kind kind) {
    auto* copy = reinterpret_cast<Value*>(allocate(c, std::max<size_t>(items.size_bytes(), 1)));
    if (!copy) return {.kind = kind};
    std::uninitialized_copy(items.begin(), items.end(), copy);
    return {.kind = kind, .size = uint32_t(items.size()), .items = copy};
}

// Adds `more` to the `count` values that *holder has. False after a failure.
static bool grow(Context& c, Value* holder, size_t count, std::initializer_list<Value> more) {
    spend(c, 1);
    if (!can_grow(holder->block, holder->items + count, more.size() * sizeof(Value))) {
        Block* block = new_block(c, (2 * count + 4) * sizeof(Value), false);
        if (!block) return false;
        auto* moved = reinterpret_cast<Value*>(block->begin);
        std::uninitialized_copy_n(holder->items, count, moved);
        block->used_bytes = count * sizeof(Value);
        holder->items = moved;
        holder->block = block;
    }
    std::uninitialized_copy(more.begin(), more.end(),
                            reinterpret_cast<Value*>(holder->block->begin + holder->block->used_bytes));
    holder->block->used_bytes += more.size() * sizeof(Value);
    return true;
}

void push(Context& c, Value* list, const Value& item) {
    const bool grown = grow(c, list, list->size, {item});
    list->size += grown;
}

Value iterate(Context& c, const Value& v) {
    if (is_list(v)) return v;
    Value list = kEmptyList;
    if (is_string(v)) {
        for (std::string_view rest = view(v); !rest.empty() && is_running(c);) {
            const size_t bytes = first_character(rest).bytes;
            push(c, &list, substring(v, rest.substr(0, bytes)));
            rest.remove_prefix(bytes);
        }
    } else if (v.kind == Kind::dict) {
        for (size_t i = 0; i < v.size && is_running(c); i++) push(c, &list, v.items[2 * i]);
    } else if (is_defined(v)) {
        refuse(c, "iterate over", v);
    }
    return list;
}

Value item_at(const Value& list, int64_t index) {
    return list.kind == Kind::range ? integer_value(list.integer + index * list.step) : list.items[index];
}

Value copy_dict(Context& c, std::span<const Value> entries) {
    Value dict = copy_list(c, entries);
    dict.kind = Kind::dict;
    dict.size /= 2;
    return dict;
}

const Value* find_entry(Context& c, std::span<const Value> entries, const Value& key) {
    spend(c, 1 + std::ssize(entries) / 8);
    for (size_t i = 0; i < entries.size() && is_running(c); i += 2) {
        const bool differs = is_string(key) && entries[i].size != key.size;
        if (!differs && equal(c, entries[i], key)) return &entries[i + 1];
    }
    return nullptr;
}

void set_entry(Context& c, Value* dict, const Value& key, const Value& value) {
    if (const Value* found = find_entry(c, entries(*dict), key)) {
        *const_cast<Value*>(found) = value;
        return;
    }
    const bool grown = grow(c, dict, 2 * size_t(dict->size), {key, value});
    dict->size += grown;
}

Value dict_items(Context& c, const Value& dict) {
    Value pairs = kEmptyList;
    for (size_t i = 0; i < dict.size && is_running(c); i++)
        push(c, &pairs, {.kind = Kind::tuple, .size = 2, .items = dict.items + 2 * i});
    return pairs;
}

// ---- Comparing

// The first position at which two lists differ, or the shorter's length.
static uint32_t mismatch(Context& c, const Value& a, const Value& b) {
    const Nested nested(c);
    uint32_t i = 0;
    while (i < std::min(a.size, b.size) && is_running(c) && equal(c, item_at(a, i), item_at(b, i))) i++;
    return i;
}

static bool equal_dicts(Context& c, const Value& a, const Value& b) {
    const Nested nested(c);
    for (size_t i = 0; i < a.size; i++) {
        const Value* other = find_entry(c, entries(b), a.items[2 * i]);
        if (!other || !equal(c, a.items[2 * i + 1], *other)) return false;
    }
    return true;
}

bool equal(Context& c, const Value& a, const Value& b) {
    const bool are_strings = is_string(a) && is_string(b);
    spend(c, are_strings && a.size == b.size ? 1 + a.size / 64 : 1);
    if (!is_running(c)) return false;
    if (are_strings) return view(a) == view(b);
    if (is_whole(a) && is_whole(b)) return a.integer == b.integer;
    if (is_number(a) && is_number(b)) return as_real(a) == as_real(b);
    if (a.kind != b.kind) return false;
    if (!is_given(a)) return true;
    if (a.size != b.size) return false;
    if (is_list(a)) return mismatch(c, a, b) == a.size;
    return a.kind == Kind::dict ? equal_dicts(c, a, b) : a.integer == b.integer;
}

bool less(Context& c, const Value& a, const Value& b) {
    const Nested nested(c);
    const bool are_strings = is_string(a) && is_string(b);
    spend(c, are_strings ? 1 + std::min(a.size, b.size) / 64 : 1);
    if (!is_running(c)) return false;
    if (is_whole(a) && is_whole(b)) return a.integer < b.integer;
    if (is_number(a) && is_number(b)) return as_real(a) < as_real(b);
    if (are_strings) return view(a) < view(b);
    if (a.kind == b.kind && is_list(a)) {
        const uint32_t at = mismatch(c, a, b);
        return at < std::min(a.size, b.size) ? less(c, item_at(a, at), item_at(b, at)) : a.size < b.size;
    }
    refuse(c, "compare that with", is_defined(a) ? b : a);
    return false;
}

// ---- Arguments

Value argument(const Arguments& arguments, size_t position, std::string_view name, const Value& fallback) {
    if (position < arguments.positional.size()) return arguments.positional[position];
    for (size_t i = 0; i < arguments.named.size(); i += 2)
        if (view(arguments.named[i]) == name) return arguments.named[i + 1];
    return fallback;
}

int64_t integer_argument(Context& c, const Arguments& arguments, size_t position, std::string_view name,
                         int64_t fallback) {
    const Value given = argument(arguments, position, name, kNone);
    if (is_whole(given)) return given.integer;
    if (given.kind != Kind::none) refuse(c, "take for an integer", given);
    return fallback;
}

Value string_argument(Context& c, const Arguments& arguments, size_t position, std::string_view name) {
    const Value given = argument(arguments, position, name);
    if (is_string(given)) return given;
    refuse(c, "take for a string", given);
    return string_value("");
}

}  // namespace spillway::jinja
