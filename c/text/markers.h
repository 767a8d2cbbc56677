// The control tokens that the chat formats of GLM, Hy4 and DeepSeek use, and the models that speak them.
#pragma once

#include <string_view>

namespace spillway {

// The first three end a reply.
constexpr const char* kGlmMarkers[] = {
    "<|endoftext|>",    "<|user|>",  "<|observation|>", "[gMASK]",     "<sop>",        "<|system|>",
    "<|assistant|>",    "<think>",   "</think>",        "<tool_call>", "</tool_call>", "<tool_response>",
    "</tool_response>", "<arg_key>", "</arg_key>",      "<arg_value>", "</arg_value>"};

// The first ends a reply. The angle brackets of a DSML tag are ordinary text.
constexpr const char* kDeepseekMarkers[] = {"<｜end▁of▁sentence｜>",
                                            "<｜begin▁of▁sentence｜>",
                                            "<｜User｜>",
                                            "<｜Assistant｜>",
                                            "<think>",
                                            "</think>",
                                            "｜DSML｜"};

constexpr const char* kDeepseekSystem = "<｜System｜>";  // from V4.1 on

// Hy4 has GLM's tags, and one more around them. A release may put a suffix such as ":opensource" at the end
// of the name in each of its control tokens, and the one that starts a turn shows it.
constexpr std::string_view kHy4StartName = "<｜hy_start", kHy4StartEnd = "｜>";

inline bool speaks_kimi(std::string_view model_type) {
    return model_type == "kimi_k3" || model_type == "kimi_k31";
}

inline bool speaks_glm(std::string_view model_type) {
    return model_type == "glm_moe_dsa" || model_type == "glm4_moe_lite" || model_type == "glm5_next";
}

inline bool speaks_deepseek(std::string_view model_type) {
    return model_type == "deepseek_v32" || model_type == "deepseek_v4" || model_type == "deepseek_v41";
}

}  // namespace spillway
