// The control tokens that the chat formats of GLM and DeepSeek use, and the models that speak them.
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

inline bool speaks_glm(std::string_view model_type) {
    return model_type == "glm_moe_dsa" || model_type == "glm4_moe_lite" || model_type == "glm5_next";
}

inline bool speaks_deepseek(std::string_view model_type) {
    return model_type == "deepseek_v32" || model_type == "deepseek_v4" || model_type == "deepseek_v41";
}

}  // namespace spillway
