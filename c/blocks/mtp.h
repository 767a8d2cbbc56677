// Multi-token prediction: the input of one more layer, made of a position's hidden state and the next token.
#pragma once

#include "step/step.h"

namespace spillway {

struct Mtp {
    Vector token_norm, hidden_norm;
    Weight project;                        // [D, 2 D], of the token and each stream together; or
    Weight token_project, hidden_project;  // [D, D], the latter of each stream
    Ring hidden;                           // of width 0 if there is no head
};

// Ends a forward pass: gives `hidden` to the head's `follow`, and keeps its last row for the head's `begin`.
void leave_for_mtp(Step& s, const Tensor& hidden, const Mtp& w);
Tensor last_hidden(Step& s, const Mtp& w);
Tensor mtp_input(Step& s, const Tensor& hidden, const Weight& embedding, const Mtp& w, float eps);

}  // namespace spillway
