#include "blocks/mtp.h"

#include "blocks/hyper_connection.h"

namespace spillway {

void leave_for_mtp(Step& s, const Tensor& hidden, const Mtp& w) {
    s.for_head = previous(s, {hidden, w.hidden});
    remember(s, {hidden, w.hidden});
}

Tensor last_hidden(Step& s, const Mtp& w) { return previous(s, {blank(s, w.hidden.width), w.hidden}); }

Tensor mtp_input(Step& s, const Tensor& hidden, const Weight& embedding, const Mtp& w, float eps) {
    const int64_t width = embedding.cols;
    const Tensor token = rmsnorm(s, embed(s, embedding), w.token_norm, eps);
    const Tensor normed = rmsnorm(s, hidden, w.hidden_norm, eps);
    const auto project_both = [&](int64_t j) {
        const Tensor both = blank(s, 2 * width);
        assign(s, columns(both, 0, width), token);
        assign(s, columns(both, width, width), stream(normed, j, width));
        return linear(s, both, w.project);
    };
    if (w.project.rows > 0 && hidden.cols == width) return project_both(0);
    if (w.project.rows > 0) {
        const Tensor streams = blank(s, hidden.cols);
        for (int64_t j = 0; j < hidden.cols / width; j++)
            assign(s, stream(streams, j, width), project_both(j));
        return streams;
    }
    const Tensor streams = spread(s, linear(s, token, w.token_project), hidden.cols / width);
    for (int64_t j = 0; j < hidden.cols / width; j++)
        add(s, stream(streams, j, width), linear(s, stream(normed, j, width), w.hidden_project));
    return streams;
}

}  // namespace spillway
