#include "app/inputs.h"

#include <poll.h>
#include <unistd.h>
#include <nlohmann/json.hpp>

#include <algorithm>

#include "base/text_file.h"
#include "base/unicode.h"
#include "models/family.h"

namespace spillway {

Status read_input(const std::optional<std::string>& path, std::string* text) {
    const std::string name = path.value_or("standard input");
    TRY(path ? read_file(name, text) : file_read_to_end(STDIN_FILENO, name, text));
    TRY(drop_byte_order_mark(name, text));
    const size_t valid = valid_utf8_bytes(*text);
    if (valid == text->size()) return {};
    return fail("%s is not UTF-8: line %ld has the byte 0x%02X; save it as UTF-8", name.c_str(),
                1 + std::count(text->data(), text->data() + valid, '\n'), uint8_t((*text)[valid]));
}

Status read_prose(const std::optional<std::string>& path, std::string* text) {
    TRY(read_input(path, text));
    drop_carriage_returns(text);
    if (text->ends_with('\n')) text->pop_back();
    return {};
}

Status attach_file(const std::string& path, std::string* message) {
    std::string text, fence = "```";
    TRY(read_prose(path == "-" ? std::nullopt : std::optional(path), &text));
    if (text.find('\0') != text.npos) return fail("%s is not a text file", path.c_str());
    while (text.find(fence) != text.npos) fence += fence;
    const std::string name = path == "-" ? "" : path.substr(path.rfind('/') + 1) + ":\n";
    *message += name + fence + '\n' + text + '\n' + fence + "\n\n";
    return {};
}

bool input_arrives(double seconds) {
    pollfd input = {STDIN_FILENO, POLLIN, 0};
    return poll(&input, 1, int(1000 * std::max(0.0, seconds))) > 0;
}

bool is_yes(const std::string& answer) {
    const std::string word(trim_spaces(answer));
    return strcasecmp(word.c_str(), "y") == 0 || strcasecmp(word.c_str(), "yes") == 0;
}

Status read_token_file(const std::string& path, std::vector<int32_t>* tokens) {
    std::string text;
    TRY(read_text_file(path, &text));
    Json list;
    if (text.find('[') != text.npos) TRY(parse_json(text, path, &list));
    if (!list.is_array() || list.empty())
        return fail("%s must hold a JSON array of one or more token ids, such as [1, 2, 3]", path.c_str());
    for (const Json& id : list) {
        if (!id.is_number_unsigned() || id.get<uint64_t>() >= kMaxVocab)
            return fail("%s: entry %zu is %.40s, which is no token id", path.c_str(), tokens->size() + 1,
                        dump_json(id).c_str());
        tokens->push_back(id.get<int32_t>());
    }
    return {};
}

}  // namespace spillway
