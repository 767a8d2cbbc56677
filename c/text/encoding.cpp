#include "text/encoding.h"

#include <array>
#include <cstdint>
#include <type_traits>

#include "base/unicode.h"

namespace spillway {

template <size_t kCodes, typename Alphabet>
static constexpr std::array<int16_t, kCodes> inverse_of(const Alphabet& alphabet) {
    std::array<int16_t, kCodes> inverse = {};
    inverse.fill(-1);
    int16_t value = 0;
    for (const std::make_unsigned_t<typename Alphabet::value_type> code : alphabet) inverse[code] = value++;
    return inverse;
}

constexpr std::string_view kBase64 = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
constexpr auto kBase64Values = inverse_of<256>(kBase64);

std::string to_base64(std::string_view bytes) {
    std::string text;
    uint32_t bits = 0, count = 0;
    for (const uint8_t byte : bytes) {
        bits = bits << 8 | byte;
        for (count += 8; count >= 6; count -= 6) text += kBase64[bits >> (count - 6) & 63];
    }
    if (count > 0) text += kBase64[bits << (6 - count) & 63];
    while (text.size() % 4 != 0) text += '=';
    return text;
}

bool from_base64(std::string_view text, std::string* bytes) {
    while (text.ends_with('=')) text.remove_suffix(1);
    uint32_t bits = 0, count = 0;
    for (const uint8_t digit : text) {
        if (kBase64Values[digit] < 0) return false;
        bits = bits << 6 | kBase64Values[digit];
        for (count += 6; count >= 8; count -= 8) *bytes += char(bits >> (count - 8));
    }
    return true;
}

constexpr std::array<int16_t, 256> kByteLevel = [] {
    std::array<int16_t, 256> codes = {};
    int16_t spare = 0x100;
    for (int byte = 0; byte < 256; byte++) {
        const bool visible = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
        codes[byte] = visible ? int16_t(byte) : spare++;
    }
    return codes;
}();
constexpr auto kByteLevelValues = inverse_of<0x100 + 68>(kByteLevel);

std::string to_byte_level(std::string_view bytes) {
    std::string text;
    for (const uint8_t byte : bytes) {
        const int code = kByteLevel[byte];
        if (code >= 0x80) text += char(0xC0 | code >> 6);
        text += char(code >= 0x80 ? 0x80 | (code & 0x3F) : code);
    }
    return text;
}

bool from_byte_level(std::string_view text, std::string* bytes) {
    while (!text.empty()) {
        const Character c = first_character(text);
        if (size_t(c.code) >= kByteLevelValues.size() || kByteLevelValues[c.code] < 0) return false;
        *bytes += char(kByteLevelValues[c.code]);
        text.remove_prefix(c.bytes);
    }
    return true;
}

}  // namespace spillway
